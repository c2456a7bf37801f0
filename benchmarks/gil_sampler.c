/* A profiling timer counts CPU time, and interrupts the thread that is spending it. The handler asks whether that
   thread holds the GIL. Waiting and being descheduled cost no CPU time, so neither distorts the share. */
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/time.h>

static int (*holds_gil)(void);
static atomic_long ticks[2]; /* without, with the GIL */

static void on_tick(int number) {
    (void)number;
    ticks[holds_gil() != 0]++;
}

int start_sampling(int (*check)(void)) {
    struct sigaction action = {.sa_handler = on_tick, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, 1000}, {0, 1000}};
    holds_gil = check;
    ticks[0] = ticks[1] = 0;
    return sigaction(SIGPROF, &action, NULL) || setitimer(ITIMER_PROF, &timer, NULL);
}

void stop_sampling(long *counts) {
    struct itimerval never = {{0, 0}, {0, 0}};
    setitimer(ITIMER_PROF, &never, NULL);
    counts[0] = ticks[0];
    counts[1] = ticks[1];
}
