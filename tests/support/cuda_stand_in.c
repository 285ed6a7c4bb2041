/* A stand-in for libcuda, which picks cards by CUDA's rules and holds memory where NVML sees it. */
#include "gpu_stand_in.h"

enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, SYSTEM_NOT_READY = 802, MOST_CARDS = 64 };

static Card visible[MOST_CARDS];
static int visible_count;

static int by_bus(const void *a, const void *b) { return ((Card *)a)->bus - ((Card *)b)->bus; }

/* CUDA numbers only the devices that it can use whole. Instances go by UUID alone. */
int cuInit(unsigned flags) {
    Card cards[MOST_CARDS], card;
    int count = 0;
    for (uintptr_t device = 1; read_card(device, &card); device++) {
        if (has(&card, "fabric=2") || has(&card, "error-802")) return SYSTEM_NOT_READY;
        if (!has(&card, "mig") && !has(&card, "lost") && !has(&card, "forbidden")) cards[count++] = card;
    }
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (order && !strcmp(order, "PCI_BUS_ID") && !has(&cards[0], "misnumbered"))
        qsort(cards, count, sizeof(Card), by_bus);
    int numbered = count;
    for (uintptr_t device = 1; read_card(device, &card); device++)
        for (int slot = 0; read_card(INSTANCE(device, slot), &card); slot++) cards[count++] = card;

    char *names = strdup(getenv("CUDA_VISIBLE_DEVICES"));
    for (char *name; (name = strsep(&names, ",")) && *name;)
        for (int n = 0; n < count; n++)
            if (*name > '9' ? !strcmp(name, cards[n].uuid) : n == atoi(name) && n < numbered)
                visible[visible_count++] = cards[n];
    return visible_count ? OK : NO_DEVICE;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : code == NO_DEVICE     ? "CUDA_ERROR_NO_DEVICE"
                                  : "CUDA_ERROR_SYSTEM_NOT_READY";
    return OK;
}

int cuDeviceGetCount(int *count) {
    *count = visible_count;
    return OK;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return OK;
}

int cuDeviceGetUuid_v2(unsigned char bytes[16], int device) {
    const char *text = visible[device].uuid + strlen("GPU-");
    for (int n = 0; n < 16; n++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &bytes[n]);
    }
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &visible[device];
    return OK;
}

int cuCtxSetCurrent(void *context) { return OK; }

/* A process has one allocation, so a later call replaces the earlier one. */
int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    static size_t own;
    FILE *lock = open_file("", "lock", "a");
    flock(fileno(lock), LOCK_EX);
    int fits = used_bytes(visible) - own + bytes <= MIB(visible->total - visible->reserved);
    if (fits) {
        char pid[16];
        snprintf(pid, sizeof pid, "%d", getpid());
        FILE *held = open_file("held/", pid, "w");
        fprintf(held, "%s %zu", visible->uuid, bytes >> 20);
        fclose(held);
        own = MIB(bytes >> 20);
    }
    fclose(lock);
    return fits ? OK : OUT_OF_MEMORY;
}

int cuMemsetD8_v2(uint64_t address, unsigned char value, size_t bytes) { return OK; }

/* These are not CUDA's. They let a test's job say where it ran, and slow down on a full card. */
unsigned first_visible_load(void) { return load_of(visible); }
const char *first_visible_uuid(void) { return visible->uuid; }
unsigned first_visible_total_mb(void) { return visible->total - visible->reserved; }
