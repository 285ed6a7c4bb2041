/* Under LD_PRELOAD, moves a process's time of day by the seconds in the file $CLOCK_SHIFT_FILE. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static volatile int64_t *shift_s;

__attribute__((constructor)) static void map_the_file(void) {
    int fd = open(getenv("CLOCK_SHIFT_FILE"), O_RDONLY);
    shift_s = mmap(NULL, sizeof *shift_s, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && shift_s) time->tv_sec += *shift_s;
    return status;
}

int gettimeofday(struct timeval *restrict time, void *restrict zone) {
    int status = syscall(SYS_gettimeofday, time, zone);
    if (shift_s) time->tv_sec += *shift_s;
    return status;
}

time_t time(time_t *result) {
    struct timeval now;
    gettimeofday(&now, NULL);
    return result ? *result = now.tv_sec : now.tv_sec;
}
