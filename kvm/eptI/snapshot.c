// SPDX-License-Identifier: GPL-2.0
/*
 * Classification of a guest, from its registers and memory alone.  KVM and the survey
 * library both call these functions, so a new kind of guest is added here.
 */
#include <linux/bitmap.h>
#include <linux/kernel.h>
#include <asm/trapnr.h>

#include "gates.h"
#include "guest_linux.h"
#include "kpti.h"
#include "snapshot.h"

#define LEGACY_GATE_SIZE	8
#define LINK_FILTER_BITS	2048

/**
 * epti_read_page_fault_handler() - Read the address in the #PF gate
 * @space: the guest address space
 * @idt_base: the address of the IDT
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: The handler's address, or 0 if the gate cannot be read.
 */
u64 epti_read_page_fault_handler(const struct epti_addr_space *space, u64 idt_base)
{
	size_t gate_size = epti_in_long_mode(space) ? sizeof(gate_desc) : LEGACY_GATE_SIZE;
	gate_desc gate = {};

	epti_read_virtual(space, idt_base + X86_TRAP_PF * gate_size, &gate, gate_size);
	return gate_offset(&gate);
}

/**
 * epti_snapshot_get_entry_point() - Get the guest kernel's entry point
 * @snapshot: the vCPU's registers
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: The address of the SYSCALL handler, or of the #PF handler if LSTAR is unusable.
 */
u64 epti_snapshot_get_entry_point(const struct epti_snapshot *snapshot)
{
	return snapshot->syscall_entry ?:
	       epti_read_page_fault_handler(&snapshot->space, snapshot->idt_base);
}

/**
 * epti_snapshot_check_mode() - Check the guest's paging mode and kernel address
 * @snapshot: the vCPU's registers
 *
 * Context: No lock is required.
 * Return: Why the guest is unsupported, or KVM_EPTI_REASON_NONE.
 */
enum kvm_epti_reason epti_snapshot_check_mode(const struct epti_snapshot *snapshot)
{
	if (!epti_in_long_mode(&snapshot->space))
		return KVM_EPTI_REASON_GUEST_32BIT;
	if (snapshot->space.paging != EPTI_PAGING_4LEVEL)
		return KVM_EPTI_REASON_GUEST_LA57;
	if (!epti_in_upper_half(snapshot->syscall_entry ?: snapshot->tss_base))
		return KVM_EPTI_REASON_KERNEL_IN_LOWER_HALF;
	return KVM_EPTI_REASON_NONE;
}

/**
 * epti_snapshot_has_call_gates() - Search the GDT and the LDT for a call gate
 * @snapshot: the vCPU's registers
 *
 * A call gate writes the kernel stack from user mode without an event that KVM could
 * reinject in the kernel view, and KVM's emulator does not implement call gates.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if either table has a present call gate.
 */
bool epti_snapshot_has_call_gates(const struct epti_snapshot *snapshot)
{
	const struct epti_addr_space *space = &snapshot->space;

	return epti_table_has_call_gate(space, snapshot->gdt_base, snapshot->gdt_limit) ||
	       (snapshot->has_ldt &&
		epti_table_has_call_gate(space, snapshot->ldt_base, snapshot->ldt_limit));
}

static bool upper_half_references(const u64 *pml4, u64 gfn)
{
	unsigned int index;

	for (index = EPTI_HALF_ENTRIES; index < EPTI_TABLE_ENTRIES; index++) {
		if ((pml4[index] & EPTI_PTE_PRESENT) && epti_get_entry_gfn(pml4[index]) == gfn)
			return true;
	}
	return false;
}

/*
 * A recursive entry in the lower half maps the process's own page tables, but nothing
 * under a hidden table.  A process can fill the lower half, so a bitmap filter avoids a
 * search of the upper half for most entries.
 */
static bool has_kernel_in_lower_half(const u64 *pml4, u64 pml4_gfn)
{
	DECLARE_BITMAP(filter, LINK_FILTER_BITS) = {};
	unsigned int index;

	for (index = EPTI_HALF_ENTRIES; index < EPTI_TABLE_ENTRIES; index++)
		__set_bit(epti_get_entry_gfn(pml4[index]) % LINK_FILTER_BITS, filter);

	for (index = 0; index < EPTI_HALF_ENTRIES; index++) {
		u64 gfn = epti_get_entry_gfn(pml4[index]);

		if (!(pml4[index] & EPTI_PTE_PRESENT) || gfn == pml4_gfn)
			continue;
		if (!(pml4[index] & EPTI_PTE_USER) ||
		    (test_bit(gfn % LINK_FILTER_BITS, filter) && upper_half_references(pml4, gfn)))
			return true;
	}
	return false;
}

/* A PML4 that cannot be read is checked at its next use. */
static enum kvm_epti_reason check_pml4(const struct epti_snapshot *snapshot, u64 *pml4)
{
	const struct epti_addr_space *space = &snapshot->space;
	u64 gfn = epti_get_entry_gfn(space->cr3);

	if (!pml4 || !space->read(space->guest, gfn << EPTI_PAGE_SHIFT, pml4, EPTI_PAGE_SIZE))
		return KVM_EPTI_REASON_NONE;
	if (upper_half_references(pml4, gfn))
		return KVM_EPTI_REASON_RECURSIVE_TABLES;

	/* Kernel mode may use identity mappings, for firmware calls or CPU startup. */
	if (snapshot->user_mode && has_kernel_in_lower_half(pml4, gfn))
		return KVM_EPTI_REASON_KERNEL_IN_LOWER_HALF;
	return KVM_EPTI_REASON_NONE;
}

/**
 * epti_snapshot_check_layout() - Check the memory layout of a guest with four-level paging
 * @snapshot: the vCPU's registers
 * @pml4: a page of scratch memory, or NULL if its allocation has failed
 *
 * The user view hides only the upper half, and protects only supervisor pages.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: Why the guest is unsupported, or KVM_EPTI_REASON_NONE.
 */
enum kvm_epti_reason epti_snapshot_check_layout(const struct epti_snapshot *snapshot, u64 *pml4)
{
	u64 table_bases[] = { snapshot->idt_base, snapshot->gdt_base, snapshot->tss_base };
	enum kvm_epti_reason reason = check_pml4(snapshot, pml4);
	const struct epti_addr_space *space = &snapshot->space;
	struct epti_walk walk;
	unsigned int i;

	if (reason)
		return reason;

	for (i = 0; i < ARRAY_SIZE(table_bases); i++) {
		if (!epti_in_upper_half(table_bases[i]))
			return KVM_EPTI_REASON_KERNEL_IN_LOWER_HALF;
		if (epti_walk(space, table_bases[i], &walk) && walk.user)
			return KVM_EPTI_REASON_KERNEL_ON_USER_PAGES;
	}
	if (snapshot->syscall_entry && epti_walk(space, snapshot->syscall_entry, &walk) &&
	    walk.user)
		return KVM_EPTI_REASON_KERNEL_ON_USER_PAGES;

	/* A nested VM exit raises the GDT's limit, until the kernel next returns to user mode. */
	if (!snapshot->in_hypervisor && epti_snapshot_has_call_gates(snapshot))
		return KVM_EPTI_REASON_CALL_GATES;
	return KVM_EPTI_REASON_NONE;
}

/**
 * epti_get_kernel_space() - Get the page tables on which the kernel serves a process
 * @user_space: the address space of a process in user mode
 * @entry_point: the address of the guest kernel's entry point
 *
 * A process's page tables under KPTI may map none of the kernel's code but the entry code.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: The kernel's address space if it is found, and otherwise a copy of @user_space.
 */
struct epti_addr_space epti_get_kernel_space(const struct epti_addr_space *user_space,
					     u64 entry_point)
{
	struct epti_addr_space space = *user_space;
	struct epti_walk user_walk, walk;

	space.cr3 = epti_linux_get_kernel_cr3(user_space->cr3);
	if (epti_walk(user_space, entry_point, &user_walk) &&
	    epti_walk(&space, entry_point, &walk) && walk.gpa == user_walk.gpa)
		return space;
	return *user_space;
}

/**
 * epti_skips_cr3_loads() - Check whether the entry code currently executes no CR3 load
 * @space: the address space of a process in user mode
 * @entry_point: the address of the guest kernel's entry point
 * @scan: the scan of the entry code
 *
 * A kernel that can enable KPTI at run time skips each CR3 load after testing a flag.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if the loads in @scan are conditional, and KPTI is disabled.
 */
bool epti_skips_cr3_loads(const struct epti_addr_space *space, u64 entry_point,
			  const struct epti_scan *scan)
{
	return !scan->incomplete &&
	       epti_find_cr3_load(space, entry_point) != EPTI_CR3_LOAD_ALWAYS &&
	       epti_probe_kpti(space, entry_point) == EPTI_KPTI_OFF;
}

/**
 * epti_check_site_clearing() - Check the exit sites for the guest's own VERW
 * @scan: the scan of the entry code
 *
 * Context: No lock is required.
 * Return: Whether no site, or every return to user mode, has a VERW.
 */
enum epti_site_clearing epti_check_site_clearing(const struct epti_scan *scan)
{
	unsigned int verw_count = 0, i;

	for (i = 0; i < scan->nr_sites; i++)
		verw_count += scan->sites[i].verw;
	if (!verw_count)
		return EPTI_SITES_LACK_VERW;
	return verw_count == scan->nr_sites && epti_sites_cover_returns(scan) ?
	       EPTI_ALL_RETURNS_CLEAR : EPTI_SOME_SITES_CLEAR;
}
