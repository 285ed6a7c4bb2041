/* A stand-in for libnvidia-ml, so that tests run the real binding without a GPU. Its structures
 * have the layouts of nvml.h.
 *
 * Beside the files that gpu_stand_in.h names, its folder has:
 *   driver     the driver's version
 *   xids       a line for each event: uuid, Xid, and the id of a GPU instance or -1
 *   open/UUID  a file that a process keeps locked once it has a handle, like /dev/nvidiaN
 */
#include <signal.h>

#include "gpu_stand_in.h"

enum {
    OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
    TOO_SMALL = 7, NO_DRIVER = 9, TIMEOUT = 10, GPU_LOST = 15,
};
enum { XID_EVENTS = 8, RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT_VALUE = 1, UNCORRECTED = 1 };
enum { ONE_PCIE_SWITCH = 10, ACROSS_SOCKETS = 50, PEER_IS_A_GPU = 0, PEER_IS_A_SWITCH = 2 };

typedef struct { uint64_t total, free, used; } Memory;
typedef struct { uint32_t version; uint64_t total, reserved, free, used; } MemoryV2;
typedef struct { char legacy_id[16]; uint32_t domain, bus, device, device_id, subsystem; char id[32]; } Pci;
typedef struct { uint32_t gpu, memory; } Rates;
typedef struct { uintptr_t device; uint64_t type, data; uint32_t gpu_instance, compute_instance; } Event;
typedef struct { uint8_t cluster[16]; uint32_t status, clique; uint8_t state; } Fabric;
typedef struct {
    uint32_t id, scope;
    int64_t timestamp, latency;
    uint32_t type, status;
    union { uint32_t unsigned_int; uint64_t whole; } value;
} Field;
typedef struct { FILE *xids; uintptr_t device; char uuid[96]; } EventSet;

static int ask(uintptr_t handle, Card *card) {
    if (!read_card(handle, card)) return NOT_FOUND;
    if (has(card, "crash")) raise(SIGSEGV);
    while (has(card, "hang")) pause();
    return has(card, "lost") ? GPU_LOST : has(card, "forbidden") ? NO_PERMISSION : OK;
}

#define ASK(handle) \
    Card card; \
    int status = ask(handle, &card); \
    if (status != OK) return status

/* Answers with the number in a quirk. A card without that quirk does not support the call. */
static int answer(uintptr_t handle, const char *quirk, unsigned *number) {
    ASK(handle);
    if (!has(&card, quirk)) return NOT_SUPPORTED;
    *number = atoi(item(&card, quirk, 0));
    return OK;
}

static int open_device(uintptr_t handle) {
    ASK(handle);
    FILE *file = open_file("open/", card.uuid, "r");
    if (file) flock(fileno(file), LOCK_SH);
    return OK;
}

static Pci pci_of(unsigned bus) {
    Pci pci = {.bus = bus};
    snprintf(pci.id, sizeof pci.id, "00000000:%02X:00.0", bus);
    return pci;
}

/* Linux keeps cached pages in the memory of a card that is a NUMA node. */
static uint64_t used_and_cached(const Card *card) {
    return used_bytes(card) + (has(card, "cached=") ? MIB(atoi(item(card, "cached=", 0))) : 0);
}

int nvmlInitWithFlags(unsigned flags) {
    Card card;
    return read_card(1, &card) ? OK : NO_DRIVER;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    FILE *file = open_file("", "driver", "r");
    int status = fgets(text, size, file) ? OK : NO_DRIVER;
    fclose(file);
    return status;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    Card card;
    for (*count = 0; read_card(*count + 1, &card);) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
    return open_device(*handle = index + 1);
}

/* This search opens every device on its way, and so fails on another that is lost. */
int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *handle) {
    Card card;
    for (*handle = 1; read_card(*handle, &card); ++*handle) {
        int status = open_device(*handle);
        if (status != OK || !strcmp(card.uuid, uuid)) return status;
    }
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *handle) {
    Card card;
    for (*handle = 1; read_card(*handle, &card); ++*handle)
        if (!strcmp(pci_of(card.bus).id, id)) return open_device(*handle);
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
    *pci = pci_of(card.bus);
    return OK;
}

int nvmlDeviceGetMinorNumber(uintptr_t handle, unsigned *minor) {
    *minor = handle - 1;
    return answer(handle, "minor=", minor) == GPU_LOST ? GPU_LOST : OK;
}

int nvmlDeviceGetMemoryInfo(uintptr_t handle, Memory *memory) {
    ASK(handle);
    if (has(&card, "mig") && !IS_INSTANCE(handle)) return NO_PERMISSION;
    if (has(&card, "unified")) return NOT_SUPPORTED;
    uint64_t used = used_and_cached(&card) + MIB(card.reserved);
    *memory = (Memory){MIB(card.total), MIB(card.total) - used, used};
    return OK;
}

int nvmlDeviceGetComputeMode(uintptr_t handle, int *mode) {
    ASK(handle);
    *mode = has(&card, "exclusive") ? 3 : has(&card, "prohibited") ? 2 : 0;
    return OK;
}

int nvmlDeviceGetUtilizationRates(uintptr_t handle, Rates *rates) {
    ASK(handle);
    unsigned load = has(&card, "saturated") ? 100 : load_of(&card);
    *rates = (Rates){load < 100 ? load : 100, 0};
    return has(&card, "mig") || has(&card, "no-rates") ? NOT_SUPPORTED : OK;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(uintptr_t handle, MemoryV2 *memory) {
    Memory old;
    int known = nvmlDeviceGetMemoryInfo(handle, &old);
    if (known != OK) return known;
    ASK(handle);
    *memory = (MemoryV2){memory->version, old.total, MIB(card.reserved), old.free, old.used - MIB(card.reserved)};
    return OK;
}

int nvmlDeviceGetNumaNodeId(uintptr_t handle, unsigned *node) { return answer(handle, "numa=", node); }

/* Processes */

static int running(uintptr_t handle, int of_mps, unsigned *count, Process *out) {
    ASK(handle);
    Process processes[MOST_PROCESSES];
    unsigned room = *count;
    *count = has(&card, "mps") == of_mps ? list_processes(&card, processes) : 0;
    if (*count > room) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) {
        out[i] = processes[i];
        if (has(&card, "no-figures")) out[i].bytes = UINT64_MAX;
        if (has(&card, "foreign-pids")) out[i].pid += 1u << 23;
    }
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, Process *out) {
    return running(handle, 0, count, out);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, Process *out) {
    return running(handle, 1, count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t handle, unsigned *count, Process *out) {
    ASK(handle);
    *count = 0;
    return OK;
}

/* MIG */

int nvmlDeviceGetMigMode(uintptr_t handle, unsigned *current, unsigned *pending) {
    ASK(handle);
    *current = *pending = has(&card, "mig");
    return has(&card, "mig") ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(uintptr_t handle, unsigned *count) {
    ASK(handle);
    *count = has(&card, "mig") ? MOST_INSTANCES : 0;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t handle, unsigned slot, uintptr_t *instance) {
    Card card;
    return ask(*instance = INSTANCE(handle, slot), &card);
}

int nvmlDeviceGetGpuInstanceId(uintptr_t handle, unsigned *id) {
    ASK(handle);
    *id = card.instance;
    return IS_INSTANCE(handle) ? OK : INVALID_ARGUMENT;
}

/* Faults */

int nvmlDeviceGetSupportedEventTypes(uintptr_t handle, uint64_t *types) {
    ASK(handle);
    *types = XID_EVENTS;
    return OK;
}

int nvmlEventSetCreate(EventSet **set) {
    *set = calloc(1, sizeof **set);
    return OK;
}

int nvmlDeviceRegisterEvents(uintptr_t handle, uint64_t types, EventSet *set) {
    ASK(handle);
    *set = (EventSet){open_file("", "xids", "r"), handle};
    strcpy(set->uuid, card.uuid);
    fseek(set->xids, 0, SEEK_END);
    return types == XID_EVENTS ? OK : NOT_SUPPORTED;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    char uuid[96];
    int xid, instance;
    clearerr(set->xids);
    while (fscanf(set->xids, "%95s %d %d", uuid, &xid, &instance) == 3) {
        *event = (Event){set->device, XID_EVENTS, xid, instance, UINT32_MAX};
        if (!strcmp(uuid, set->uuid)) return OK;
    }
    return TIMEOUT;
}

int nvmlDeviceGetTotalEccErrors(uintptr_t handle, unsigned type, unsigned counter, uint64_t *count) {
    unsigned errors = 0;
    int status = answer(handle, type == UNCORRECTED ? "ecc=" : "corrected=", &errors);
    *count = errors;
    return status;
}

int nvmlDeviceGetRemappedRows(uintptr_t handle, unsigned *correctable, unsigned *uncorrectable,
                              unsigned *is_pending, unsigned *has_failed) {
    ASK(handle);
    *is_pending = has(&card, "remap-pending");
    *has_failed = has(&card, "remap-failed");
    *correctable = *uncorrectable = *is_pending;
    return has(&card, "mig") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetFieldValues(uintptr_t handle, int count, Field *fields) {
    ASK(handle);
    for (Field *field = fields; field < fields + count; field++) {
        /* Only the member that the type names is defined. */
        field->value.whole = UINT64_MAX;
        field->type = UNSIGNED_INT_VALUE;
        field->status = field->id != RECOVERY_ACTION_FIELD
            ? NOT_SUPPORTED : answer(handle, "recovery=", &field->value.unsigned_int);
    }
    return OK;
}

int nvmlDeviceGetGpuFabricInfo(uintptr_t handle, Fabric *fabric) {
    unsigned state = 0, error = 0;
    answer(handle, "fabric-error=", &error);
    int status = answer(handle, "fabric=", &state);
    *fabric = (Fabric){.status = error, .state = state};
    return status;
}

/* Links. `pcie=N` puts a card behind PCIe switch N. `nvlinks=2,2,0` gives the bus at the other end
 * of each NVLink, or 0 for an NVSwitch. */

int nvmlDeviceGetTopologyCommonAncestor(uintptr_t first, uintptr_t second, unsigned *level) {
    unsigned a = 0, b = 0;
    int status = answer(first, "pcie=", &a);
    if (status == OK) status = answer(second, "pcie=", &b);
    *level = a == b ? ONE_PCIE_SWITCH : ACROSS_SOCKETS;
    return status;
}

static int peer_of(uintptr_t handle, unsigned link, unsigned *bus) {
    ASK(handle);
    if (!has(&card, "nvlinks=")) return NOT_SUPPORTED;
    if (!item(&card, "nvlinks=", link)) return INVALID_ARGUMENT;
    *bus = atoi(item(&card, "nvlinks=", link));
    return OK;
}

int nvmlDeviceGetNvLinkState(uintptr_t handle, unsigned link, unsigned *is_active) {
    unsigned bus;
    *is_active = 1;
    return peer_of(handle, link, &bus);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(uintptr_t handle, unsigned link, unsigned *type) {
    unsigned bus = 0;
    int status = peer_of(handle, link, &bus);
    *type = bus ? PEER_IS_A_GPU : PEER_IS_A_SWITCH;
    return status;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(uintptr_t handle, unsigned link, Pci *pci) {
    unsigned bus = 0;
    int status = peer_of(handle, link, &bus);
    *pci = pci_of(bus);
    return status;
}
#endif
