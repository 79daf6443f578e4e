"""Coverage-guided fuzzing of the extension's decoders beside their twins, under AddressSanitizer and UBSan.

From the root of the checkout, with atheris and clang installed:

    .ci/sanitize --fuzz python -m tests.fuzz.fuzz_kernels ABSOLUTE_WORK_FOLDER -max_total_time=1200

Only the C code guides it. Any exception is a finding, and gets a test.
"""

from tests.fuzz.kernel_targets import KernelTargets
from tests.fuzz.running import fuzz

if __name__ == "__main__":
    fuzz(KernelTargets)
