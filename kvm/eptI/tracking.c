// SPDX-License-Identifier: GPL-2.0
/*
 * PML4 tracking, which hides every L3 table that a process's upper half references.
 *
 * In the CR3 modes, each PML4 is tracked from its load until it is written while idle.
 * In KVM_EPTI_TRACKING_ROOT, only the kernel's reference PML4 is tracked.
 */
#include "epti.h"
#include "frames.h"
#include "guest_linux.h"
#include "invalidate.h"
#include "status.h"
#include "tracking.h"
#include "vm.h"
#include "window.h"

/* The number of idle PML4s that stay tracked. */
#define IDLE_PML4S	64

/* The index in @l3_gfns of the L3 table that maps the kernel image and the stubs. */
#define IMAGE_INDEX	(epti_get_entry_index(EPTI_LINUX_IMAGE_BASE, 0) - EPTI_HALF_ENTRIES)

/**
 * epti_init_tracking() - Initialize a VM's list of tracked PML4s
 * @vm: the VM's state
 *
 * Context: VM creation, or the caller holds kvm->lock.
 */
void epti_init_tracking(struct epti_vm *vm)
{
	INIT_LIST_HEAD(&vm->tracking.pml4s);
}

static void release_l3(struct epti_vm *vm, gfn_t gfn)
{
	struct epti_frame *frame = epti_find_frame(vm, gfn);

	if (!frame)
		return;

	/* The guest may reuse the frame for any purpose, so remove every dependency on it. */
	if (frame->l3_refcount == 1) {
		if (frame->page[EPTI_VIEW_USER])
			epti_zap_shadow_state(vm);
		if (frame->walk_dep_count)
			epti_invalidate_range(vm, gfn_to_gpa(gfn), PAGE_SIZE);
	}

	frame->l3_refcount--;
	epti_update_frame(vm, frame);
}

static gfn_t get_linked_gfn(struct epti_vm *vm, u64 entry)
{
	gfn_t gfn = epti_get_entry_gfn(entry);

	return (entry & EPTI_PTE_PRESENT) && !epti_in_window(vm, gfn) ? gfn : EPTI_NO_GFN;
}

/**
 * epti_link_l3() - Hide the L3 table of a PML4 entry, and release the previous one
 * @vm: the VM's state
 * @pml4: the tracked PML4
 * @index: the entry's index within the upper half
 * @entry: the entry's current or next value
 *
 * Context: The caller holds vm->lock.
 */
void epti_link_l3(struct epti_vm *vm, struct epti_pml4 *pml4, unsigned int index, u64 entry)
{
	gfn_t old_gfn = pml4->l3_gfns[index], new_gfn = get_linked_gfn(vm, entry);
	struct epti_frame *frame;

	lockdep_assert_held(&vm->lock);

	if (new_gfn == old_gfn)
		return;

	/*
	 * The old table is released before the write is performed and the guest flushes
	 * its TLB.  No vCPU may run until then, or keep the old entry cached.
	 */
	if (old_gfn != EPTI_NO_GFN) {
		epti_request_sync(vm);
		kvm_flush_remote_tlbs(vm->kvm);
	}

	if (new_gfn != EPTI_NO_GFN) {
		frame = epti_get_frame(vm, new_gfn);
		if (!frame)
			return;
		frame->l3_refcount++;
		epti_update_frame(vm, frame);
	}

	pml4->l3_gfns[index] = new_gfn;
	release_l3(vm, old_gfn);

	/* If that entry of the reference PML4 changes, the page is being overwritten. */
	if (index == IMAGE_INDEX && pml4->gfn == vm->tracking.ref_pml4_gfn)
		epti_request_restart(vm);
}

/* Returns whether the upper half matches @pml4->l3_gfns.  With @update, also makes them match. */
static bool compare_l3_gfns(struct epti_vm *vm, struct epti_pml4 *pml4, bool update)
{
	struct epti_addr_space space = epti_get_physical_space(vm);
	struct epti_table table = { .space = &space, .gfn = pml4->gfn };
	bool matches = true;
	unsigned int index;

	for (index = 0; index < EPTI_HALF_ENTRIES; index++) {
		u64 entry = epti_read_table_entry(&table, EPTI_HALF_ENTRIES + index);

		if (table.unreadable)
			break;
		if (get_linked_gfn(vm, entry) == pml4->l3_gfns[index])
			continue;

		matches = false;
		if (update)
			epti_link_l3(vm, pml4, index, entry);
	}

	if (update)
		pml4->unreadable = table.unreadable;
	return matches && !table.unreadable;
}

/**
 * epti_rescan_pml4() - Update a tracked PML4 from guest memory
 * @vm: the VM's state
 * @pml4: the tracked PML4
 *
 * Context: The caller holds vm->lock.
 */
void epti_rescan_pml4(struct epti_vm *vm, struct epti_pml4 *pml4)
{
	lockdep_assert_held(&vm->lock);

	compare_l3_gfns(vm, pml4, true);
}

static struct epti_pml4 *find_pml4(struct epti_vm *vm, u64 cr3)
{
	struct epti_frame *frame = epti_find_frame(vm, epti_get_entry_gfn(cr3));

	return frame ? frame->pml4 : NULL;
}

/* Uses each vCPU's CR3 at its last VM exit.  A running vCPU may since have loaded a CR3 target. */
static bool pml4_in_use(struct epti_vm *vm, struct epti_pml4 *pml4)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	if (!epti_traps_cr3(vm))
		return pml4->gfn == vm->tracking.ref_pml4_gfn;

	kvm_for_each_vcpu(i, vcpu, vm->kvm) {
		if (epti_get_entry_gfn(READ_ONCE(to_epti(vcpu)->cr3.loaded)) == pml4->gfn)
			return true;
	}
	return false;
}

/**
 * epti_tracked_pml4s_valid() - Compare the tracked PML4s with guest memory
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 * Return: %true if each PML4 that can be loaded without a rescan is unchanged.
 */
bool epti_tracked_pml4s_valid(struct epti_vm *vm)
{
	struct epti_pml4 *pml4;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry(pml4, &vm->tracking.pml4s, lru) {
		if ((pml4->is_cr3_target || pml4_in_use(vm, pml4)) &&
		    !compare_l3_gfns(vm, pml4, false))
			return false;
	}
	return true;
}

static void free_pml4(struct epti_vm *vm, struct epti_pml4 *pml4)
{
	struct epti_frame *frame;
	unsigned int index;

	for (index = 0; index < EPTI_HALF_ENTRIES; index++)
		release_l3(vm, pml4->l3_gfns[index]);

	frame = epti_find_frame(vm, pml4->gfn);
	frame->pml4 = NULL;
	epti_update_frame(vm, frame);

	list_del(&pml4->lru);
	vm->tracking.nr_pml4s--;
	kfree(pml4->l3_gfns);
	kfree(pml4);
}

/**
 * epti_untrack_pml4() - Stop tracking a PML4, and free its record
 * @vm: the VM's state
 * @pml4: the tracked PML4
 *
 * A vCPU that has it loaded tracks it again before it runs.
 *
 * Context: The caller holds vm->lock.
 */
void epti_untrack_pml4(struct epti_vm *vm, struct epti_pml4 *pml4)
{
	lockdep_assert_held(&vm->lock);

	if (pml4->gfn == vm->tracking.ref_pml4_gfn)
		epti_start_tracking(vm);
	else if (pml4->is_cr3_target || pml4_in_use(vm, pml4))
		epti_request_sync(vm);

	free_pml4(vm, pml4);
}

static void untrack_idle_pml4s(struct epti_vm *vm, unsigned int max_count)
{
	struct epti_pml4 *pml4, *next;

	list_for_each_entry_safe(pml4, next, &vm->tracking.pml4s, lru) {
		if (vm->tracking.nr_pml4s <= max_count)
			break;
		if (!pml4_in_use(vm, pml4))
			epti_untrack_pml4(vm, pml4);
	}
}

/* A VM exit updates each vCPU's cr3.loaded. */
static void refresh_loaded_cr3s(struct epti_vm *vm)
{
	if (vm->tracking.mode == KVM_EPTI_TRACKING_CR3_TARGET)
		epti_request_sync(vm);
}

/**
 * epti_untrack_pml4_if_idle() - Stop tracking a PML4 before a write, unless it is in
 *	use
 * @vcpu: the vCPU
 * @pml4: the tracked PML4
 *
 * An idle PML4 may have been freed, and process data must not be interpreted as
 * entries.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_untrack_pml4_if_idle(struct kvm_vcpu *vcpu, struct epti_pml4 *pml4)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	lockdep_assert_held(&vm->lock);

	if (epti_traps_cr3(vm) && pml4->gfn == epti_get_entry_gfn(kvm_read_cr3(vcpu)))
		return;

	if (pml4_in_use(vm, pml4))
		refresh_loaded_cr3s(vm);
	if (!pml4_in_use(vm, pml4))
		epti_untrack_pml4(vm, pml4);
}

static bool is_hidden(struct epti_vm *vm, gfn_t gfn)
{
	struct epti_frame *frame = epti_find_frame(vm, gfn);

	return frame && frame->l3_refcount;
}

/**
 * epti_try_unhide() - Unhide a frame that only idle PML4s reference
 * @vm: the VM's state
 * @gfn: the guest frame number
 *
 * Context: The caller holds vm->lock.
 * Return: %true if the frame is not hidden.
 */
bool epti_try_unhide(struct epti_vm *vm, gfn_t gfn)
{
	lockdep_assert_held(&vm->lock);

	if (is_hidden(vm, gfn)) {
		refresh_loaded_cr3s(vm);
		untrack_idle_pml4s(vm, 0);
	}
	return !is_hidden(vm, gfn);
}

static struct epti_pml4 *add_pml4(struct epti_vm *vm, gfn_t gfn)
{
	struct epti_pml4 *pml4 = kzalloc(sizeof(*pml4), GFP_KERNEL_ACCOUNT);
	gfn_t *l3_gfns = kmalloc_array(EPTI_HALF_ENTRIES, sizeof(*l3_gfns), GFP_KERNEL_ACCOUNT);
	struct epti_frame *frame = pml4 && l3_gfns ? epti_get_frame(vm, gfn) : NULL;

	if (!frame) {
		kfree(l3_gfns);
		kfree(pml4);
		epti_record_oom(vm);
		return NULL;
	}

	memset64(l3_gfns, EPTI_NO_GFN, EPTI_HALF_ENTRIES);
	pml4->l3_gfns = l3_gfns;
	pml4->gfn = gfn;
	list_add(&pml4->lru, &vm->tracking.pml4s);
	vm->tracking.nr_pml4s++;

	frame->pml4 = pml4;
	epti_update_frame(vm, frame);
	return pml4;
}

/* Scans even a PML4 that was tracked: DMA may have written it while it was free. */
static struct epti_pml4 *track_pml4(struct epti_vm *vm, u64 cr3)
{
	struct epti_pml4 *pml4;

	/* A frame in the window is EPTI's, and a page walk from it causes an EPT violation. */
	if (epti_in_window(vm, epti_get_entry_gfn(cr3)))
		return NULL;

	pml4 = find_pml4(vm, cr3) ?: add_pml4(vm, epti_get_entry_gfn(cr3));
	if (pml4) {
		list_move_tail(&pml4->lru, &vm->tracking.pml4s);
		epti_rescan_pml4(vm, pml4);
	}
	return pml4;
}

/**
 * epti_start_tracking() - Enter the fastest tracking mode that is sound for any guest
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_start_tracking(struct epti_vm *vm)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	lockdep_assert_held(&vm->lock);

	epti_request_sync(vm);

	/* Each vCPU records its CR3 before it runs.  A halted vCPU may have a freed PML4 loaded. */
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		WRITE_ONCE(to_epti(vcpu)->cr3.loaded, 0);

	vm->tracking.ref_pml4_gfn = EPTI_NO_GFN;
	WRITE_ONCE(vm->tracking.mode, min(vm->max_tracking_mode, KVM_EPTI_TRACKING_CR3_TARGET));
}

/**
 * epti_stop_tracking() - Stop tracking every PML4
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_stop_tracking(struct epti_vm *vm)
{
	struct epti_pml4 *pml4, *next;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry_safe(pml4, next, &vm->tracking.pml4s, lru)
		free_pml4(vm, pml4);

	vm->tracking.ref_pml4_gfn = EPTI_NO_GFN;
	vm->tracking.ref_unsound = false;
	WRITE_ONCE(vm->tracking.mode, KVM_EPTI_TRACKING_NONE);
}

/*
 * Loads of a CR3 target cannot be counted, so a value becomes a target when it misses
 * twice within EPTI_CR3_MISSES misses.
 */
static void count_cr3_miss(struct epti_vcpu *epti, u64 cr3)
{
	int i;

	for (i = 0; i < EPTI_CR3_MISSES; i++) {
		if (epti->cr3.misses[i] == cr3) {
			epti->cr3.misses[i] = 0;
			epti->cr3.targets[epti->cr3.next_target++ % EPTI_CR3_TARGETS] = cr3;
			return;
		}
	}
	epti->cr3.misses[epti->cr3.next_miss++ % EPTI_CR3_MISSES] = cr3;
}

static bool pml4_maps_stubs(struct epti_vm *vm, struct epti_pml4 *pml4)
{
	return !vm->trampolines.installed ||
	       pml4->l3_gfns[IMAGE_INDEX] == vm->trampolines.l3_gfn;
}

/**
 * epti_set_cr3_exiting() - Set which of a vCPU's CR3 loads cause a VM exit
 * @vcpu: the vCPU
 * @enable: whether any load does
 * @targets: EPTI_CR3_TARGETS operands that do not, with 0 for an unused one; or NULL
 *
 * Context: @vcpu must be loaded.
 */
void epti_set_cr3_exiting(struct kvm_vcpu *vcpu, bool enable, const u64 *targets)
{
	unsigned int max_targets = vmx_misc_cr3_count(vmcs_config.misc), nr_targets = 0, i;

	for (i = 0; targets && i < EPTI_CR3_TARGETS && nr_targets < max_targets; i++) {
		if (targets[i])
			vmcs_writel(CR3_TARGET_VALUE0 + 2 * nr_targets++, targets[i]);
	}
	vmcs_write32(CR3_TARGET_COUNT, nr_targets);

	if (enable)
		exec_controls_setbit(to_vmx(vcpu), CPU_BASED_CR3_LOAD_EXITING);
	else
		exec_controls_clearbit(to_vmx(vcpu), CPU_BASED_CR3_LOAD_EXITING);
}

/* Returns the vCPU's CR3 targets, or NULL if it may have none. */
static const u64 *update_cr3_targets(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	u64 last_miss = epti->cr3.last_miss;
	struct epti_vm *vm = epti->vm;
	unsigned int i;

	epti->cr3.last_miss = 0;
	if (vm->tracking.mode != KVM_EPTI_TRACKING_CR3_TARGET || !vcpu->epti.view)
		return NULL;

	if (last_miss)
		count_cr3_miss(epti, last_miss);

	for (i = 0; i < EPTI_CR3_TARGETS; i++) {
		struct epti_pml4 *pml4 = find_pml4(vm, epti->cr3.targets[i]);

		if (pml4 && !pml4->unreadable && pml4_maps_stubs(vm, pml4))
			pml4->is_cr3_target = true;
		else
			epti->cr3.targets[i] = 0;
	}
	return epti->cr3.targets;
}

/**
 * epti_sync_tracking() - Track a vCPU's PML4, and set its CR3 exit controls
 * @vcpu: the vCPU
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_sync_tracking(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	bool runnable = vcpu->epti.view && !epti->halted_irqs_off;
	struct epti_vm *vm = epti->vm;

	lockdep_assert_held(&vm->lock);

	epti->cr3.tracked = kvm_read_cr3(vcpu);
	WRITE_ONCE(epti->cr3.loaded, runnable ? epti->cr3.tracked : 0);

	if (runnable && epti_traps_cr3(vm)) {
		struct epti_pml4 *pml4 = track_pml4(vm, epti->cr3.tracked);

		/* The vCPU will exit on that page too, and the VMM may then supply it. */
		if (pml4 && pml4->unreadable)
			epti_set_needs_sync(epti);
		untrack_idle_pml4s(vm, IDLE_PML4S + atomic_read(&vm->kvm->online_vcpus));
	}
	epti_set_cr3_exiting(vcpu, runnable && epti_traps_cr3(vm), update_cr3_targets(vcpu));
}

/**
 * epti_revalidate_tracking() - Check the PML4 of a process that is about to run
 * @vcpu: the vCPU
 *
 * If the reference PML4 does not cover the process's PML4, tracking falls back to a CR3 mode.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_revalidate_tracking(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_pml4 *pml4;

	lockdep_assert_held(&vm->lock);

	if (!epti_traps_cr3(vm)) {
		if (epti_pml4_covers(&space, vm->tracking.ref_pml4_gfn,
				     epti_get_entry_gfn(space.cr3)))
			return;

		epti_count_repair(vm);
		vm->tracking.ref_unsound = true;
		epti_start_tracking(vm);
	}

	pml4 = track_pml4(vm, space.cr3);
	if (pml4)
		pml4->user_code_ran = true;
}

/**
 * epti_try_ref_tracking() - Switch to tracking only the reference PML4, if that is
 *	sound
 * @vcpu: the vCPU
 *
 * No CR3 load exits in that mode.  See epti_linux_find_ref_pml4().
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_try_ref_tracking(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_pml4 *pml4;
	gfn_t ref_gfn;

	lockdep_assert_held(&vm->lock);

	if (vm->tracking.mode == vm->max_tracking_mode || vm->tracking.ref_unsound ||
	    !epti_linux_find_ref_pml4(&space, &ref_gfn) || !track_pml4(vm, gfn_to_gpa(ref_gfn)))
		return;

	list_for_each_entry(pml4, &vm->tracking.pml4s, lru) {
		if (pml4->user_code_ran && !epti_pml4_covers(&space, ref_gfn, pml4->gfn))
			return;
	}

	epti_request_sync(vm);
	vm->tracking.ref_pml4_gfn = ref_gfn;
	WRITE_ONCE(vm->tracking.mode, KVM_EPTI_TRACKING_ROOT);
	untrack_idle_pml4s(vm, 0);
}
