/* Counts the ticks of a CPU-time timer, and those that interrupt a thread while it holds the GIL. */
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/time.h>

int PyGILState_Check(void);

atomic_int ticks, ticks_with_gil;

/* Linux gives the signal to the thread that was running when the timer ran out. */
static void count(int signal) {
    (void)signal;
    ticks += 1;
    ticks_with_gil += PyGILState_Check();
}

void start(void) {
    ticks = ticks_with_gil = 0;
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = count, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_PROF, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
}

void stop(void) { setitimer(ITIMER_PROF, &(struct itimerval){{0, 0}, {0, 0}}, NULL); }
