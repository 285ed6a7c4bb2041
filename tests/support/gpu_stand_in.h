/* The cards and processes that the stand-ins for NVML and CUDA share.
 *
 * Every call reads the folder $NVML_STAND_IN afresh:
 *   cards      a line for each device: uuid|name|bus|total MiB|reserved MiB|quirks
 *   held/PID   "uuid MiB", which counts for as long as that process lives
 *   busy/PID   the percentage of the time for which that process keeps its card busy
 *
 * Quirks are words such as `lost` or `ecc=2`. `mig=1:9728,2:19968` gives a device two MIG
 * instances, each with the id of its GPU instance and its MiB.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { MOST_PROCESSES = 256, MOST_INSTANCES = 7 };
#define MIB(n) ((uint64_t)(n) << 20)

typedef struct { char uuid[96], name[96], quirks[256]; unsigned bus, total, reserved, instance; } Card;
typedef struct { uint32_t pid; uint64_t bytes; uint32_t gpu_instance, compute_instance; } Process;

/* A device's handle is its line number. An instance's also has its slot. */
#define INSTANCE(device, slot) ((device) | (uintptr_t)((slot) + 1) << 8)
#define IS_INSTANCE(handle) ((handle) >> 8)

static FILE *open_file(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", getenv("NVML_STAND_IN"), folder, name);
    return fopen(path, mode);
}

static int has(const Card *card, const char *quirk) { return strstr(card->quirks, quirk) != NULL; }

/* Returns the text of an item in a quirk such as `nvlinks=2,2,3`, or NULL. */
static const char *item(const Card *card, const char *quirk, unsigned place) {
    const char *text = strstr(card->quirks, quirk);
    if (!text) return NULL;
    for (text += strlen(quirk); place--; text++) {
        text += strcspn(text, ", ");
        if (*text != ',') return NULL;
    }
    return text;
}

static int read_card(uintptr_t handle, Card *card) {
    FILE *file = open_file("", "cards", "r");
    char line[512];
    int found = 0;
    for (uintptr_t number = 1; file && !found && fgets(line, sizeof line, file); number++)
        found = number == (handle & 0xFF);
    if (file) fclose(file);
    if (!found) return 0;
    card->quirks[0] = 0;
    sscanf(line, "%95[^|]|%95[^|]|%u|%u|%u|%255[^\n]", card->uuid, card->name, &card->bus,
           &card->total, &card->reserved, card->quirks);
    if (!IS_INSTANCE(handle)) return 1;

    unsigned slot = (handle >> 8) - 1;
    const char *instance = item(card, "mig=", slot);
    if (!instance || sscanf(instance, "%u:%u", &card->instance, &card->total) != 2) return 0;
    card->reserved = 0;
    snprintf(card->uuid, sizeof card->uuid, "MIG-%08u-0000-0000-%04u-%012u", card->bus, slot, card->total);
    snprintf(strchr(card->name, 0), 20, " MIG %ugb", (card->total + 1023) / 1024);
    return 1;
}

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
        FILE *file = entry->d_name[0] == '.' ? NULL : open_file("held/", entry->d_name, "r");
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

/* Processes that do not say how busy they are keep the card 40% busy between them. */
static unsigned load_of(const Card *card) {
    Process processes[MOST_PROCESSES];
    unsigned sum = 0, others = 0, percent;
    for (unsigned i = list_processes(card, processes); i--;) {
        char pid[16];
        snprintf(pid, sizeof pid, "%u", processes[i].pid);
        FILE *file = open_file("busy/", pid, "r");
        if (file && fscanf(file, "%u", &percent) == 1) sum += percent;
        else others = 40;
        if (file) fclose(file);
    }
    return sum + others;
}
