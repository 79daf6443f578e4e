"""Write scikit-learn's handwritten digits as a snapshot, and read them back."""

import tempfile

import numpy as np
from sklearn.datasets import load_digits

import snapshot_io as sio

digits = load_digits()
elements = (
    {"image": image.astype(np.uint8), "label": label} for image, label in zip(digits.images, digits.target, strict=True)
)

with tempfile.TemporaryDirectory() as folder:
    sio.write(f"{folder}/digits.snap", elements, metadata={"source": "UCI optical digits"})

    snap = sio.open(f"{folder}/digits.snap")
    print(snap)
    print("Element 17 is a", snap[17]["label"])
    batch = next(snap.shuffle(seed=0).batches(256))
    print("A shuffled batch:", batch["image"].shape, "with the labels", batch["label"][:10], "...")
    np.testing.assert_array_equal(snap.to_numpy()["image"], digits.images)
    print(f"All {len(snap)} images came back as they were written.")
