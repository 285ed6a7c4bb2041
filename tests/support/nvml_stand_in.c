/* A stand-in for libnvidia-ml, so that tests run the real binding without a GPU.
 *
 * Every call reads the folder $NVML_STAND_IN afresh:
 *   cards      a line for each card: uuid|name|bus|total MiB|reserved MiB|quirks
 *   held/PID   "uuid MiB", which counts for as long as that process lives
 */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, GPU_LOST = 15 };
enum { MOST_PROCESSES = 256 };
#define MIB(n) ((uint64_t)(n) << 20)

typedef struct { char uuid[96], name[96], quirks[96]; unsigned bus, total, reserved; } Card;
typedef struct { uint64_t total, free, used; } Memory;
typedef struct { uint32_t version; uint64_t total, reserved, free, used; } MemoryV2;
typedef struct { uint32_t pid; uint64_t bytes; uint32_t gpu_instance, compute_instance; } Process;
typedef struct { char legacy_id[16]; uint32_t domain, bus, device, device_id, subsystem; char id[32]; } Pci;
typedef struct { uint32_t gpu, memory; } Rates;

static FILE *open_file(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", getenv("NVML_STAND_IN"), folder, name);
    return fopen(path, "r");
}

/* A handle is the card's line number. */
static int read_card(uintptr_t handle, Card *card) {
    FILE *file = open_file("", "cards");
    char line[512];
    int found = 0;
    for (uintptr_t number = 1; file && !found && fgets(line, sizeof line, file); number++)
        found = number == handle;
    if (file) fclose(file);
    if (!found) return NOT_FOUND;
    card->quirks[0] = 0;
    sscanf(line, "%95[^|]|%95[^|]|%u|%u|%u|%95[^\n]", card->uuid, card->name, &card->bus,
           &card->total, &card->reserved, card->quirks);
    return OK;
}

static int has(const Card *card, const char *quirk) { return strstr(card->quirks, quirk) != NULL; }

static int ask(uintptr_t handle, Card *card) {
    if (read_card(handle, card) != OK) return NOT_FOUND;
    if (has(card, "crash")) raise(SIGSEGV);
    while (has(card, "hang")) pause();
    return has(card, "lost") ? GPU_LOST : OK;
}

#define ASK(handle) \
    Card card; \
    int status = ask(handle, &card); \
    if (status != OK) return status

static int lives(const char *pid) {
    char path[300], stat[512] = "";
    snprintf(path, sizeof path, "/proc/%s/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    char *read = fgets(stat, sizeof stat, file);
    fclose(file);
    return read && strrchr(stat, ')')[2] != 'Z';
}

static unsigned list_processes(const Card *card, Process *processes) {
    char path[4096], uuid[96];
    unsigned count = 0, size;
    snprintf(path, sizeof path, "%s/held", getenv("NVML_STAND_IN"));
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && count < MOST_PROCESSES && (entry = readdir(folder));) {
        FILE *file = entry->d_name[0] == '.' ? NULL : open_file("held/", entry->d_name);
        if (!file) continue;
        if (fscanf(file, "%95s %u", uuid, &size) == 2 && !strcmp(uuid, card->uuid) && lives(entry->d_name))
            processes[count++] = (Process){atoi(entry->d_name), MIB(size), 0, 0};
        fclose(file);
    }
    if (folder) closedir(folder);
    return count;
}

static uint64_t used_bytes(const Card *card) {
    Process processes[MOST_PROCESSES];
    uint64_t sum = 0;
    for (unsigned i = list_processes(card, processes); i--;) sum += processes[i].bytes;
    return sum;
}

int nvmlInitWithFlags(unsigned flags) {
    Card card;
    return read_card(1, &card) == OK ? OK : NO_DRIVER;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "580.0-stand-in");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    Card card;
    for (*count = 0; read_card(*count + 1, &card) == OK;) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
    ASK(*handle = index + 1);
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *handle) {
    Card card;
    for (*handle = 1; read_card(*handle, &card) == OK; ++*handle)
        if (!strcmp(card.uuid, uuid)) return ask(*handle, &card);
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(uintptr_t handle, char *text, unsigned size) {
    ASK(handle);
    snprintf(text, size, "%s", card.uuid);
    return OK;
}

int nvmlDeviceGetName(uintptr_t handle, char *text, unsigned size) {
    ASK(handle);
    snprintf(text, size, "%s", card.name);
    return OK;
}

int nvmlDeviceGetPciInfo_v3(uintptr_t handle, Pci *pci) {
    ASK(handle);
    *pci = (Pci){.bus = card.bus};
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", card.bus);
    return OK;
}

int nvmlDeviceGetMemoryInfo(uintptr_t handle, Memory *memory) {
    ASK(handle);
    if (has(&card, "unified")) return NOT_SUPPORTED;
    uint64_t used = used_bytes(&card) + MIB(card.reserved);
    *memory = (Memory){MIB(card.total), MIB(card.total) - used, used};
    return OK;
}

int nvmlDeviceGetComputeMode(uintptr_t handle, int *mode) {
    ASK(handle);
    *mode = has(&card, "exclusive") ? 3 : 0;
    return OK;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMigMode(uintptr_t handle, unsigned *current, unsigned *pending) {
    ASK(handle);
    *current = *pending = has(&card, "mig");
    return has(&card, "mig") ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t handle, MemoryV2 *memory) {
    ASK(handle);
    if (has(&card, "unified")) return NOT_SUPPORTED;
    uint64_t used = used_bytes(&card), total = MIB(card.total), reserved = MIB(card.reserved);
    *memory = (MemoryV2){memory->version, total, reserved, total - reserved - used, used};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, Process *out) {
    ASK(handle);
    Process processes[MOST_PROCESSES];
    unsigned room = *count;
    *count = list_processes(&card, processes);
    if (*count > room) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) {
        out[i] = processes[i];
        if (has(&card, "no-figures")) out[i].bytes = UINT64_MAX;
        if (has(&card, "foreign-pids")) out[i].pid += 1u << 23;
    }
    return OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t handle, unsigned *count, Process *out) {
    ASK(handle);
    *count = 0;
    return OK;
}
#endif

int nvmlDeviceGetUtilizationRates(uintptr_t handle, Rates *rates) {
    ASK(handle);
    *rates = (Rates){has(&card, "saturated") ? 100 : used_bytes(&card) ? 40 : 0, 0};
    return OK;
}
