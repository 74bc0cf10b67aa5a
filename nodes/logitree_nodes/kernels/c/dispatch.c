// Which instruction sets this processor can run, and what Python calls in them directly.
#include <math.h>
#include <string.h>

#include "call.h"

extern const InstructionSet avx512vnni, avx512, avx2, neon, plain;

#ifdef __x86_64__
#include <cpuid.h>

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// How many of `SETS`, from the first, this processor or its operating system lacks.
static int lacking(void) {
    unsigned a, b, c, d, saved;
    __cpuid(1, a, b, c, d);
    if (!has(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return 3;
    __asm__ volatile("xgetbv"
                     : "=a"(saved), "=d"(d)
                     : "c"(0)); // The registers that a switch saves.
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2) || !has(saved, 0x06))
        return 3;
    if (!has(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) || !has(saved, 0xe6))
        return 2;
    return has(c, bit_AVX512VNNI) ? 0 : 1;
}

static const InstructionSet *const SETS[] = {&avx512vnni, &avx512, &avx2, &plain, NULL};
#elif defined(__aarch64__)
static int lacking(void) { return 0; }
static const InstructionSet *const SETS[] = {&neon, &plain, NULL};
#else
static int lacking(void) { return 0; }
static const InstructionSet *const SETS[] = {&plain, NULL};
#endif

static const InstructionSet *const *usable; // Fastest first.

__attribute__((constructor)) static void look(void) { usable = SETS + lacking(); }

const InstructionSet *instruction_set(const char *name) {
    const InstructionSet *const *set = usable;
    while (*set && strcmp((*set)->name, name)) set++;
    return *set;
}

// NULL after the last.
EXPORT const char *logitree_instruction_set(int index) {
    return usable[index] ? usable[index]->name : NULL;
}

EXPORT double logitree_exp_sum(int set, const float *logits, int64_t count, double temperature,
                               const float *marks, Spread *spread) {
    return usable[set]->exp_sum(logits, count, temperature, marks, spread);
}

EXPORT double logitree_multiply_add(int set, int64_t times) {
    return usable[set]->multiply_add(times);
}

// In place, from exactly rounded steps. NaN for what is not finite and above 0.
EXPORT void logitree_log(double *values, int64_t count) {
    for (double *x = values; x != values + count; x++) {
        int exponent;
        double fraction = *x > 0 && *x < INFINITY ? frexp(*x, &exponent) : (exponent = 0, NAN);
        if (fraction < 0.7071067811865476) fraction *= 2, exponent--;
        double s = (fraction - 1) / (fraction + 1); // The logarithm is twice its inverse tanh.
        double square = s * s, series = square * (2. / 21);
        for (int odd = 19; odd > 1; odd -= 2) series = (series + 2. / odd) * square;
        *x = exponent * 0.6931471805599453 + (2 * s + s * series);
    }
}
