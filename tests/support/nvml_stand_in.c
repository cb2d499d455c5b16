/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load. nvml.py builds and steers it.
 * Its state is a mapped file, so that a worker can set the power that the runner reads. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define PERIOD_S 0.1
#define CARDS 8
enum { OK = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };

/* In the order of FIELDS in nvml.py. A *_ERROR is what that query returns instead of its value. */
enum {
    PRESENT, WATTS, UTILIZATION, REASONS, MIG, PID_0, BYTES_0, PID_1, BYTES_1,
    HANDLE_ERROR, ENERGY_ERROR, INSTANT_ERROR, AVERAGE_ERROR, UTILIZATION_ERROR, TEMPERATURE_ERROR, PROCESSES_ERROR,
    TRUE_J, COUNTER_J, SINCE_S, FIELDS
};
typedef double *Card;
static double (*cards)[FIELDS];
static int state = -1;

int stand_in_open(const char *path) {
    if (state >= 0) close(state);
    state = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (state < 0 || ftruncate(state, CARDS * sizeof *cards)) return DRIVER_NOT_LOADED;
    cards = mmap(NULL, CARDS * sizeof *cards, PROT_READ | PROT_WRITE, MAP_SHARED, state, 0);
    return cards == MAP_FAILED ? DRIVER_NOT_LOADED : OK;
}

/* Integrates the power exactly up to now. The counter shows that integral as of its last tick.
 * A test that moves the counter itself puts SINCE_S in the future. */
static void advance(Card card) {
    struct timespec clock;
    flock(state, LOCK_EX);
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = clock.tv_sec + clock.tv_nsec / 1e9, tick = (int64_t)(now / PERIOD_S) * PERIOD_S;
    if (!card[SINCE_S]) card[SINCE_S] = now, card[COUNTER_J] = card[TRUE_J] = 1e6;
    if (tick > card[SINCE_S]) card[COUNTER_J] = card[TRUE_J] + card[WATTS] * (tick - card[SINCE_S]);
    if (now > card[SINCE_S]) card[TRUE_J] += card[WATTS] * (now - card[SINCE_S]), card[SINCE_S] = now;
    flock(state, LOCK_UN);
}

void stand_in_set(int index, int field, double value) { advance(cards[index]), cards[index][field] = value; }
double stand_in_get(int index, int field) { return advance(cards[index]), cards[index][field]; }

static int index_of(Card card) { return (card - cards[0]) / FIELDS; }

int nvmlInitWithFlags(unsigned flags) { return cards ? OK : stand_in_open(getenv("NVML_STAND_IN")); }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "999.1"), OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; *count < CARDS && cards[*count][PRESENT];) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card *card) {
    if (index >= CARDS || !cards[index][PRESENT]) return INVALID_ARGUMENT;
    return *card = cards[index], cards[index][HANDLE_ERROR];
}

int nvmlDeviceGetName(Card card, char *text, unsigned size) { return snprintf(text, size, "Stand-in GPU"), OK; }

int nvmlDeviceGetUUID(Card card, char *text, unsigned size) {
    return snprintf(text, size, "GPU-abcdef0%d-1111-2222-3333-444444444444", index_of(card)), OK;
}

typedef struct { char legacy[16]; unsigned domain, bus, device; } Pci;
int nvmlDeviceGetPciInfo_v3(Card card, Pci *pci) { return pci->bus = 0xa0 + index_of(card), OK; }

int nvmlDeviceGetMigMode(Card card, unsigned *now, unsigned *pending) { return *now = *pending = card[MIG], OK; }

int nvmlDeviceGetTotalEnergyConsumption(Card card, uint64_t *mj) {
    return advance(card), *mj = card[COUNTER_J] * 1000, card[ENERGY_ERROR];
}

int nvmlDeviceGetPowerUsage(Card card, unsigned *mw) { return *mw = card[WATTS] * 1000, card[AVERAGE_ERROR]; }
int nvmlDeviceGetEnforcedPowerLimit(Card card, unsigned *mw) { return *mw = 700000, OK; }

typedef struct { uint32_t id, scope; int64_t at, latency; unsigned type, status; union { unsigned ui; double d; }; } Field;
int nvmlDeviceGetFieldValues(Card card, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->type = 1;
        field->status = field->id == 186 ? card[INSTANT_ERROR] : INVALID_ARGUMENT;
        field->ui = field->status ? 0 : card[WATTS] * 1000;
    }
    return OK;
}

int nvmlDeviceGetUtilizationRates(Card card, unsigned *rates) {
    return rates[0] = card[UTILIZATION], rates[1] = 7, card[UTILIZATION_ERROR];
}

int nvmlDeviceGetMemoryInfo(Card card, uint64_t *total_free_used) {
    total_free_used[0] = 80ULL << 30, total_free_used[1] = 60ULL << 30, total_free_used[2] = 20ULL << 30;
    return OK;
}

int nvmlDeviceGetTemperature(Card card, unsigned sensor, unsigned *c) { return *c = 61, card[TEMPERATURE_ERROR]; }

int nvmlDeviceGetClockInfo(Card card, unsigned graphics_sm_memory, unsigned *mhz) {
    return *mhz = graphics_sm_memory == 2 ? 2619 : 1980, OK;
}

int nvmlDeviceGetCurrentClocksEventReasons(Card card, uint64_t *reasons) { return *reasons = card[REASONS], OK; }

typedef struct { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; } Process;
int nvmlDeviceGetComputeRunningProcesses_v3(Card card, unsigned *count, Process *processes) {
    unsigned room = *count;
    if (card[PROCESSES_ERROR]) return card[PROCESSES_ERROR];
    *count = (card[PID_0] > 0) + (card[PID_1] > 0);
    if (room < *count) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        double bytes = card[BYTES_0 + 2 * i];
        processes[i] = (Process){card[PID_0 + 2 * i], bytes < 0 ? UINT64_MAX : (uint64_t)bytes};
    }
    return OK;
}
