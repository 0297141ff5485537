/* SPDX-License-Identifier: GPL-2.0 */
/* Test output in the format of kvm-unit-tests, and requests to host/qemu_proxy.c. */
#ifndef REPORT_H
#define REPORT_H

#include <stdbool.h>
#include <stdint.h>

#include "abi.h"

/* Under epti=require, an unsupported guest must be blocked before it prints this message. */
#define USER_CODE_RUNS "user code runs"

/* Set by the argument "control": EPTI is off, so secrets must leak. */
extern bool is_control_run;

void set_arguments(const char *command_line);
bool has_argument(const char *word);

#define __format(n) __attribute__((format(printf, n, n + 1)))

/* Supported conversions: %s, %lu and %lx. */
__format(1) void print_line(const char *format, ...);
__format(2) void report(bool passed, const char *format, ...);
_Noreturn void report_summary(void);

/* Sends a request to the QEMU proxy. read_response() waits for the response. */
__format(1) void send_request(const char *format, ...);
unsigned long read_response(void);
/* Returns the KVM statistic @name of this VM, summed over its vCPUs. */
unsigned long read_stat(const char *name);
void report_stat(const char *name, unsigned long expected);
void report_exposed_state(enum kvm_epti_reason reason);
void report_kpti_state(void);

static inline void write_port(uint16_t port, uint8_t value)
{
	asm volatile("outb %0, %1" : : "a"(value), "d"(port));
}

static inline void write_port32(uint16_t port, uint32_t value)
{
	asm volatile("outl %0, %1" : : "a"(value), "d"(port));
}

static inline uint8_t read_port(uint16_t port)
{
	uint8_t value;

	asm volatile("inb %1, %0" : "=a"(value) : "d"(port));
	return value;
}

#endif /* REPORT_H */
