/* Under LD_PRELOAD, stops Redis's clock at the microseconds that the file $CLOCK_FILE holds. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>

int gettimeofday(struct timeval *time, void *zone) {
    static volatile int64_t *shared;
    if (!shared) {
        int file = open(getenv("CLOCK_FILE"), O_RDONLY);
        shared = mmap(NULL, sizeof *shared, PROT_READ, MAP_SHARED, file, 0);
        if (shared == MAP_FAILED) abort();
    }
    int64_t now = *shared;
    time->tv_sec = now / 1000000;
    time->tv_usec = now % 1000000;
    return 0;
}
