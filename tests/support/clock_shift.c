/* Under LD_PRELOAD, moves a process's wall clock by $CLOCK_SHIFT_S. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = syscall(SYS_clock_gettime, clock, time);
    const char *shift = getenv("CLOCK_SHIFT_S");
    if (clock == CLOCK_REALTIME && shift) time->tv_sec += atoi(shift);
    return status;
}
