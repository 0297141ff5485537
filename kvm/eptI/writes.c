// SPDX-License-Identifier: GPL-2.0
/* Guest writes to write-tracked frames.  The views are updated before the write is performed. */
#include "epti.h"
#include "frame_ring.h"
#include "frames.h"
#include "invalidate.h"
#include "lock.h"
#include "state.h"
#include "status.h"
#include "tracking.h"
#include "trampolines.h"
#include "vm.h"
#include "walk_deps.h"
#include "writes.h"
#include "trace.h"

static void prepare_entry_change(struct epti_vm *vm, gpa_t gpa, u64 old_entry, u64 new_entry)
{
	const u64 user_bits = EPTI_PTE_PRESENT | EPTI_PTE_USER;
	unsigned int index = offset_in_page(gpa) / sizeof(u64);
	struct epti_frame *frame = epti_find_frame(vm, gpa_to_gfn(gpa));

	if (!frame)
		return;

	if (frame->is_mirrored && (new_entry & user_bits) == user_bits &&
	    (old_entry & user_bits) != user_bits)
		epti_zap_shadow_state(vm);
	if (frame->walk_dep_count)
		epti_invalidate_entry(vm, gpa, old_entry, new_entry);
	if (frame->pml4 && index >= EPTI_HALF_ENTRIES)
		epti_link_l3(vm, frame->pml4, index - EPTI_HALF_ENTRIES, new_entry);
}

/*
 * Before a write to @gfn, discard the state that any write to @gfn invalidates.  Returns
 * whether @gfn is still write-tracked.
 */
static bool prune_write_tracking(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_frame *frame = epti_find_frame(vm, gfn);

	if (!frame)
		return false;

	if (frame->is_source)
		epti_zap_shadow_state(vm);
	if (frame->rings)
		epti_remove_ring_frame(vm, gfn, frame->rings);
	if (frame->exec_writable)
		epti_revoke_exec(vm, gfn);
	if (frame->pml4)
		epti_untrack_pml4_if_idle(vcpu, frame->pml4);

	return epti_frame_is_write_tracked(frame);
}

/**
 * epti_write_begin() - Update the views before an emulated write within one page
 * @vcpu: the vCPU
 * @gpa: the guest-physical address
 * @data: the bytes to write
 * @bytes: the length of @data
 *
 * Context: Takes vm->lock, which epti_write_end() releases.  @vcpu must be loaded.
 */
void epti_write_begin(struct kvm_vcpu *vcpu, gpa_t gpa, const void *data, int bytes)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	gpa_t entry_gpa, end = gpa + bytes;

	epti_lock(vm);

	if (!prune_write_tracking(vcpu, gpa_to_gfn(gpa)))
		return;

	for (entry_gpa = ALIGN_DOWN(gpa, sizeof(u64)); entry_gpa < end; entry_gpa += sizeof(u64)) {
		gpa_t copy_start = max(gpa, entry_gpa);
		gpa_t copy_end = min(end, entry_gpa + sizeof(u64));
		u64 old_entry, new_entry;

		if (kvm_read_guest(vm->kvm, entry_gpa, &old_entry, sizeof(old_entry)))
			return;

		new_entry = old_entry;
		memcpy((u8 *)&new_entry + (copy_start - entry_gpa), data + (copy_start - gpa),
		       copy_end - copy_start);
		prepare_entry_change(vm, entry_gpa, old_entry, new_entry);
	}
}

/**
 * epti_write_end() - Update the views after an emulated write
 * @vcpu: the vCPU
 * @gpa: the guest-physical address
 *
 * Context: Releases vm->lock.  @vcpu must be loaded.
 */
void epti_write_end(struct kvm_vcpu *vcpu, gpa_t gpa)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_frame *frame = epti_find_frame(vm, gpa_to_gfn(gpa));

	lockdep_assert_held(&vm->lock);

	/* A compare-and-exchange may have failed. */
	if (frame && frame->pml4)
		epti_rescan_pml4(vm, frame->pml4);

	if (vm->trampolines.installed && vm->trampolines.l3_gfn == gpa_to_gfn(gpa))
		epti_refresh_l3(vm);

	epti_report_status(vm);
	epti_unlock(vm);
}

/**
 * epti_set_accessed_dirty() - Set the A/D bits that the CPU cannot write in a
 *	write-tracked table
 * @vcpu: the vCPU
 * @walk: the page walk
 * @gfn: the guest frame number
 * @dirty: whether to set a leaf's dirty bit unconditionally
 *
 * The accessed bit is set in each entry of @walk that lies in @gfn.  A leaf that was
 * already accessed also gets the dirty bit.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_set_accessed_dirty(struct kvm_vcpu *vcpu, const struct epti_walk *walk, gfn_t gfn,
			     bool dirty)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	int depth;

	lockdep_assert_held(&vm->lock);

	for (depth = 0; depth < walk->depth; depth++) {
		gpa_t gpa = walk->entry_gpa[depth];
		u8 flags;

		if (gpa_to_gfn(gpa) != gfn || kvm_read_guest(vm->kvm, gpa, &flags, sizeof(flags)) ||
		    !(flags & EPTI_PTE_PRESENT))
			continue;

		/* The CPU has already checked the W bit, whose effect depends on CR0.WP. */
		if (depth == walk->depth - 1 && (dirty || (flags & EPTI_PTE_ACCESSED)))
			flags |= EPTI_PTE_DIRTY;
		flags |= EPTI_PTE_ACCESSED;
		kvm_vcpu_write_guest(vcpu, gpa, &flags, sizeof(flags));
	}

	if (vm->trampolines.installed && vm->trampolines.l3_gfn == gfn)
		epti_refresh_l3(vm);
}

/* Whether the kernel's current instruction needs the grant that a write to @gfn would revoke. */
static bool writes_own_frame(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	struct epti_frame *frame = epti_find_frame(to_epti_vm(vcpu), gfn);
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	u64 rip = kvm_get_linear_rip(vcpu);
	struct epti_walk walk;

	if (!frame || !frame->exec_writable || epti_in_user_mode(vcpu))
		return false;

	return (epti_walk(&space, rip, &walk) && gpa_to_gfn(walk.gpa) == gfn) ||
	       (epti_walk(&space, rip + EPTI_MAX_INSN_LENGTH - 1, &walk) &&
		gpa_to_gfn(walk.gpa) == gfn);
}

/* KVM cannot emulate the write, so invalidate everything that write-tracks the frame. */
static void stop_write_tracking(struct kvm_vcpu *vcpu, const struct epti_violation *violation)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	gfn_t gfn = violation->gfn;
	struct epti_frame *frame;

	guard(epti_vm)(vm);

	if (!violation->in_event && writes_own_frame(vcpu, gfn)) {
		epti_reject_guest(vm, KVM_EPTI_REASON_UNTRACKABLE_WRITE);
		return;
	}

	frame = epti_find_frame(vm, gfn);
	if (frame && (frame->is_mirrored || frame->page[EPTI_VIEW_KERNEL]))
		epti_zap_shadow_state(vm);
	epti_invalidate_range(vm, gfn_to_gpa(gfn), PAGE_SIZE);

	if (!frame || !frame->pml4)
		return;

	if (gfn == epti_get_entry_gfn(kvm_read_cr3(vcpu)))
		epti_reject_guest(vm, KVM_EPTI_REASON_UNTRACKABLE_WRITE);
	else
		epti_untrack_pml4(vm, frame->pml4);
}

/**
 * epti_handle_write() - Handle an EPT violation for a write to a write-tracked frame
 * @vcpu: the vCPU
 * @violation: the EPT violation
 *
 * Context: May take vm->lock.  @vcpu must be loaded.
 * Return: 1 to resume the guest, 0 to exit to the VMM, or a negative error code.
 */
int epti_handle_write(struct kvm_vcpu *vcpu, const struct epti_violation *violation)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_walk walk;
	int r = -EOPNOTSUPP;

	++vcpu->stat.epti_table_writes;
	trace_kvm_epti_table_write(vcpu, violation->va);

	scoped_guard(epti_vm, to_epti_vm(vcpu)) {
		if ((violation->in_event || !writes_own_frame(vcpu, violation->gfn)) &&
		    !prune_write_tracking(vcpu, violation->gfn))
			return 1;

		if (violation->in_walk) {
			epti_walk(&space, violation->va, &walk);
			epti_set_accessed_dirty(vcpu, &walk, violation->gfn, false);
			return 1;
		}
	}

	if (!violation->in_event)
		r = kvm_emulate_instruction(vcpu, EMULTYPE_OPTIONAL | EMULTYPE_DEBUG_TRAPS);
	if (r != -EOPNOTSUPP)
		return r;

	stop_write_tracking(vcpu, violation);
	return 1;
}
