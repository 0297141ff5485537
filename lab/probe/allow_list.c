// SPDX-License-Identifier: GPL-2.0
/*
 * Identifies the pages of the GDT, the IDT and the TSS, which must translate in user
 * mode. Before 4.15, Linux stores them in the direct map and in the kernel image.
 */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>

#include "oracle.h"
#include "probe.h"

/* The size excludes the I/O bitmap, which is not on the allow-list. */
#define TSS_SIZE	104
#define TABLES_PER_CPU	3

struct __attribute__((packed)) descriptor_table_register {
	uint16_t limit;
	uint64_t base_address;
};

static struct table {
	const char *name;
	uint64_t base_address, size;
} tables[TABLES_PER_CPU * CPU_SETSIZE];
static size_t table_count;

static sigjmp_buf umip_context;

static void handle_umip_fault(int signal)
{
	siglongjmp(umip_context, 1);
}

static uint64_t read_tss_base(uint64_t descriptor_address)
{
	uint64_t low_qword = read_after_fault(descriptor_address).value;
	uint64_t high_qword = oracle_read(descriptor_address + sizeof(low_qword)).value;

	return high_qword << 32 | low_qword >> 56 << 24 | (low_qword >> 16 & 0xffffff);
}

/* Under UMIP, Linux returns dummy addresses or sends SIGSEGV. No page is then allow-listed. */
static void add_current_cpu_tables(void)
{
	struct descriptor_table_register gdt, idt;
	uint16_t tss_selector;

	signal(SIGSEGV, handle_umip_fault);
	if (sigsetjmp(umip_context, 1))
		return;
	asm volatile("sgdt %0; sidt %1; str %2" : "=m"(gdt), "=m"(idt), "=m"(tss_selector));

	tables[table_count++] = (struct table){ "GDT", gdt.base_address, gdt.limit + 1 };
	tables[table_count++] = (struct table){ "IDT", idt.base_address, idt.limit + 1 };
	tables[table_count++] =
		(struct table){ "TSS", read_tss_base(gdt.base_address + (tss_selector & ~7)),
				TSS_SIZE };
}

void load_allow_list(void)
{
	cpu_set_t initial_cpus, single_cpu;

	if (sched_getaffinity(0, sizeof(initial_cpus), &initial_cpus))
		err(1, "sched_getaffinity");
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (!CPU_ISSET(cpu, &initial_cpus))
			continue;
		CPU_ZERO(&single_cpu);
		CPU_SET(cpu, &single_cpu);
		/* This fails for an offline CPU. */
		if (!sched_setaffinity(0, sizeof(single_cpu), &single_cpu))
			add_current_cpu_tables();
	}
	if (sched_setaffinity(0, sizeof(initial_cpus), &initial_cpus))
		err(1, "sched_setaffinity");
}

/* Returns a table that overlaps the @size bytes at @address, or NULL. */
static const struct table *find_table(uint64_t address, uint64_t size)
{
	for (const struct table *table = tables; table < tables + table_count; table++)
		if (address - table->base_address < table->size ||
		    table->base_address - address < size)
			return table;
	return NULL;
}

/*
 * The address alone is not sufficient: a shadow TSS has the address of the guest's
 * TSS, whose page also holds other per-CPU data.
 */
const char *get_allow_list_name(uint64_t page_address)
{
	const struct table *table = find_table(page_address, PAGE_SIZE);

	for (uint64_t address = page_address; table && address - page_address < PAGE_SIZE;
	     address++)
		if ((uint8_t)oracle_read(address).value && !find_table(address, 1))
			return NULL;
	return table ? table->name : NULL;
}
