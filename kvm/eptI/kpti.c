// SPDX-License-Identifier: GPL-2.0
/*
 * A kernel with KPTI loads CR3 as soon as it is entered, and a process's tables
 * map only individual 4 KiB pages of its data.  Both tests read a bounded number of
 * entries, however many CPUs and threads the guest has.
 */
#include <linux/kernel.h>

#include "kpti.h"
#include "opcodes.h"
#include "scan.h"

#define MAX_ENTRY_INSNS		128
/* A handler tests within this many instructions whether it was entered from user mode. */
#define MODE_TEST_INSNS		8

/*
 * PML4 entries whose first page directory is probed.  Linux's direct map is under the
 * first or second such entry.
 */
#define PROBED_PML4_ENTRIES	4
/* Page tables that are probed in each page directory. */
#define PROBED_PAGE_TABLES	8

#define DIRECTORY_DEPTH		(EPTI_LEVELS - 2)

/* A 32-bit kernel that maps its own tables does so in the last page directory. */
#define LAST_32BIT_PAGE		0xfffff000

static bool is_call(struct insn *insn)
{
	/* 32-bit code calls the next instruction to read EIP. */
	if (get_opcode(insn) == OP_CALL)
		return insn->immediate.value;
	return get_opcode(insn) == OP_GROUP5 && get_modrm_reg(insn) == GROUP5_CALL;
}

/*
 * Search for a CR3 load from @address.  Conditional branches are followed only among the
 * first @branch_limit instructions.
 */
static enum epti_cr3_load search_path(const struct epti_addr_space *space, u64 address,
				      int branch_limit)
{
	enum insn_mode mode = epti_in_long_mode(space) ? INSN_MODE_64 : INSN_MODE_32;
	enum epti_cr3_load load = EPTI_CR3_LOAD_ALWAYS;
	u8 code[EPTI_MAX_INSN_LENGTH];
	struct insn insn;
	int nr_insns;

	for (nr_insns = 0; nr_insns < MAX_ENTRY_INSNS; nr_insns++) {
		if (insn_decode(&insn, code,
				epti_read_virtual(space, address, code, sizeof(code)), mode))
			break;
		if (is_cr3_load(&insn))
			return load;

		address += insn.length;
		if (is_jmp(get_opcode(&insn))) {
			address += insn.immediate.value;
		} else if (is_jcc(get_opcode(&insn))) {
			load = EPTI_CR3_LOAD_CONDITIONAL;
			if (nr_insns < branch_limit &&
			    search_path(space, address + insn.immediate.value, 0))
				return load;
		} else if (is_call(&insn) || ends_block(&insn)) {
			break;
		}
	}
	return EPTI_CR3_LOAD_NONE;
}

/**
 * epti_find_cr3_load() - Search for a CR3 load between an entry point and its first
 *	call
 * @space: the guest address space
 * @entry_point: the address of the guest kernel's entry point
 *
 * A kernel that has booted without KPTI has replaced that load or selected another
 * entry point, unless it tests a flag.  Later branches are not followed: they may lead
 * to its exit code.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: Whether there is a CR3 load, and whether a conditional branch precedes it.
 */
enum epti_cr3_load epti_find_cr3_load(const struct epti_addr_space *space, u64 entry_point)
{
	return search_path(space, entry_point, MODE_TEST_INSNS);
}

/* The permissions that remain for @entry under @parent_entry: every level must grant W and U. */
static u64 inherit_permissions(u64 entry, u64 parent_entry)
{
	return entry & (parent_entry | ~(EPTI_PTE_WRITABLE | EPTI_PTE_USER));
}

static bool is_kernel_data(u64 entry)
{
	return epti_is_writable(entry) && !(entry & EPTI_PTE_USER);
}

static bool maps_only_kernel_data(const struct epti_addr_space *space, u64 parent_entry,
				  bool needs_nx)
{
	struct epti_table table = { .space = space, .gfn = epti_get_entry_gfn(parent_entry) };
	unsigned int index;

	for (index = 0; index < epti_get_table_length(space); index++) {
		u64 entry = inherit_permissions(epti_read_table_entry(&table, index), parent_entry);

		if (!is_kernel_data(entry) || (needs_nx && !((entry | parent_entry) & EPTI_PTE_NX)))
			return false;
	}
	return true;
}

/* Whether the page directory under @parent_entry maps all of one entry's range as kernel data. */
static bool probe_directory(const struct epti_addr_space *space, u64 parent_entry, u64 image_pdpte)
{
	/* FreeBSD's PTI maps all kernel text writable, with small pages. */
	bool needs_nx = epti_in_long_mode(space) &&
			epti_get_entry_gfn(parent_entry) == epti_get_entry_gfn(image_pdpte);
	struct epti_table directory = { .space = space, .gfn = epti_get_entry_gfn(parent_entry) };
	unsigned int index, table_count = 0, stride;
	u64 entry;

	for (index = 0; index < epti_get_table_length(space); index++) {
		entry = inherit_permissions(epti_read_table_entry(&directory, index), parent_entry);
		if (!epti_is_leaf(entry, DIRECTORY_DEPTH))
			table_count += epti_is_writable(entry);
		else if (is_kernel_data(entry))
			return true;
	}

	/* Without large pages, nearly every table of a direct map is full. */
	stride = table_count / PROBED_PAGE_TABLES + 1;
	for (index = 0, table_count = 0; index < epti_get_table_length(space); index++) {
		entry = inherit_permissions(epti_read_table_entry(&directory, index), parent_entry);
		if (!epti_is_writable(entry) || epti_is_leaf(entry, DIRECTORY_DEPTH) ||
		    ++table_count % stride)
			continue;
		if (maps_only_kernel_data(space, entry, needs_nx))
			return true;
		if (table_count / stride == PROBED_PAGE_TABLES)
			break;
	}
	return false;
}

/* @entry, in an L3 table, is a 1 GiB page or references a page directory. */
static bool probe_l3_entry(const struct epti_addr_space *space, u64 entry, u64 image_pdpte)
{
	if (epti_is_leaf(entry, DIRECTORY_DEPTH - 1))
		return is_kernel_data(entry);
	return epti_is_writable(entry) && probe_directory(space, entry, image_pdpte);
}

static bool probe_first_l3_entry(const struct epti_addr_space *space, u64 parent_entry,
				 u64 image_pdpte)
{
	struct epti_table l3 = { .space = space, .gfn = epti_get_entry_gfn(parent_entry) };
	unsigned int index;

	for (index = 0; index < EPTI_TABLE_ENTRIES; index++) {
		u64 entry = epti_read_table_entry(&l3, index);

		if (entry & EPTI_PTE_PRESENT)
			return probe_l3_entry(space, inherit_permissions(entry, parent_entry),
					      image_pdpte);
	}
	return false;
}

/* The entry that references the page directory of @walk, or CR3 with 32-bit paging. */
static u64 get_directory_entry(const struct epti_addr_space *space, const struct epti_walk *walk)
{
	if (space->paging == EPTI_PAGING_32BIT)
		return (space->cr3 & EPTI_PTE_ADDRESS) | EPTI_PTE_PRESENT | EPTI_PTE_WRITABLE |
		       EPTI_PTE_USER;
	if (space->paging == EPTI_PAGING_PAE)
		return walk->entry[1];
	return inherit_permissions(walk->entry[1], walk->entry[0]);
}

/**
 * epti_maps_kernel_data() - Check whether an address space maps kernel data
 * @space: the guest address space
 * @entry_point: the address of the guest kernel's entry point
 *
 * Read-only pages are ignored, because KPTI may keep kernel text mapped.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if @space maps a whole large page or page table of writable supervisor
 *	   memory, near @entry_point or at the start of a direct map.
 */
bool epti_maps_kernel_data(const struct epti_addr_space *space, u64 entry_point)
{
	struct epti_table pml4 = { .space = space };
	unsigned int index, probe_count = 0;
	struct epti_walk walk;
	u64 image_pdpte;

	epti_walk(space, entry_point, &walk);
	image_pdpte = get_directory_entry(space, &walk);
	if (probe_l3_entry(space, image_pdpte, image_pdpte))
		return true;
	if (!epti_in_long_mode(space))
		return false;

	pml4.gfn = epti_get_entry_gfn(walk.entry_gpa[0]);
	for (index = EPTI_HALF_ENTRIES;
	     index < EPTI_TABLE_ENTRIES && probe_count < PROBED_PML4_ENTRIES; index++) {
		u64 entry = epti_read_table_entry(&pml4, index);

		if (!epti_is_writable(entry))
			continue;
		if (probe_first_l3_entry(space, entry, image_pdpte))
			return true;
		probe_count++;
	}
	return false;
}

static bool has_recursive_entry(const struct epti_addr_space *space)
{
	struct epti_table table = { .space = space, .gfn = epti_get_entry_gfn(space->cr3) };
	struct epti_walk walk;
	unsigned int index;

	if (space->paging == EPTI_PAGING_PAE) {
		epti_walk(space, LAST_32BIT_PAGE, &walk);
		table.gfn = epti_get_entry_gfn(get_directory_entry(space, &walk));
	}

	for (index = 0; index < epti_get_table_length(space); index++) {
		u64 entry = epti_read_table_entry(&table, index);

		if ((entry & EPTI_PTE_PRESENT) && !(entry & EPTI_PTE_LARGE) &&
		    epti_get_entry_gfn(entry) == table.gfn)
			return true;
	}
	return false;
}

/**
 * epti_probe_kpti() - Determine whether a guest has KPTI
 * @space: the address space of a process in user mode
 * @entry_point: the address of the guest kernel's entry point
 *
 * Windows and the BSDs, which have recursive tables, choose their entry points at boot
 * and branch only for a privileged process.  In Linux, such a branch disables KPTI for
 * every process.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: The state of KPTI for the process.
 */
enum epti_kpti epti_probe_kpti(const struct epti_addr_space *space, u64 entry_point)
{
	enum epti_cr3_load load = epti_find_cr3_load(space, entry_point);
	struct epti_walk walk;

	if (load == EPTI_CR3_LOAD_NONE || !epti_walk(space, entry_point, &walk) || walk.user)
		return EPTI_KPTI_OFF;
	if (!epti_maps_kernel_data(space, entry_point))
		return EPTI_KPTI_ON;
	if (load == EPTI_CR3_LOAD_CONDITIONAL && has_recursive_entry(space))
		return EPTI_KPTI_UNCONFIRMED;
	return EPTI_KPTI_OFF;
}
