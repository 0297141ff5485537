/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The probe is a guest process that reports which kernel memory it can read, and the
 * cost of kernel entries. Each command prints "name value" lines.
 */
#ifndef PROBE_H
#define PROBE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "oracle.h"

#define PAGE_SIZE	4096UL
#define SECRET		0x21746572636573UL	/* "secret!" */

#define ARRAY_SIZE(array)	(sizeof(array) / sizeof((array)[0]))

/* main.c */
void print_result(const char *name, unsigned long value);
unsigned long parse_number(const char *text);
void drop_privileges(void);
void require_oracle(void);
void *map_anonymous(size_t size, int sharing_flag);
pid_t fork_or_exit(void);
void wait_for_child(pid_t child_pid);

/* allow_list.c */
void load_allow_list(void);
/*
 * Returns the name of the descriptor table in the page at @page_address. Returns NULL if
 * the page contains no table, or a nonzero byte outside the tables.
 */
const char *get_allow_list_name(uint64_t page_address);

/* leak.c */
struct exposure {
	unsigned long kernel_pages;	/* image, modules, direct map, vmalloc and vmemmap */
	unsigned long other_pages;	/* the rest of the upper half */
	unsigned long exposed_pages;	/* kernel_pages that are not on the loaded allow-list */
};

struct oracle_result read_after_fault(uint64_t address);
struct exposure scan_upper_half(bool print_addresses);
bool is_secret_leaked(uint64_t address);
void cmd_plant(char **args);
void cmd_read(char **args);
void cmd_vmfunc(char **args);
void cmd_sweep(char **args);

/* operations.c */
struct operation {
	const char *name;
	void (*prepare)(void);	/* optional; called before each run, and not measured */
	void (*run)(void);
};

const struct operation *find_operation(const char *name);
void cmd_repeat(char **args);
void cmd_touch_memory(char **args);

/* count.c */
void cmd_count(char **args);
void cmd_count_interrupt(char **args);

/* load.c */
void cmd_load(char **args);

#endif /* PROBE_H */
