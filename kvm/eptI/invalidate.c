// SPDX-License-Identifier: GPL-2.0
/* Invalidation of the shadow state and of exec grants. */
#include "epti.h"
#include "frames.h"
#include "invalidate.h"
#include "status.h"
#include "vm.h"
#include "walk_deps.h"

/**
 * epti_zap_shadow_state() - Discard the shadow state
 * @vm: the VM's state
 *
 * The shadow state is everything derived from the addresses of the guest's tables and
 * code: the user view's upper half, and the trampolines.  It is discarded as a whole.
 * The guest stays protected on the trap path while it is rebuilt on demand.
 *
 * Pointers to frames stay valid.  Pointers into shadow pages do not.
 *
 * Context: The caller holds vm->lock.
 */
void epti_zap_shadow_state(struct epti_vm *vm)
{
	struct kvm_vcpu *vcpu;
	unsigned long i;

	lockdep_assert_held(&vm->lock);

	epti_request_sync(vm);

	if (vm->patches.nr_exits)
		epti_set_reason(vm, KVM_EPTI_REASON_LAYOUT_CHANGED);
	memset(&vm->shadow, 0, sizeof(vm->shadow));
	memset(&vm->trampolines, 0, sizeof(vm->trampolines));
	memset(vm->rings, 0, sizeof(vm->rings));
	memset(&vm->entries, 0, sizeof(vm->entries));
	memset(&vm->patches, 0, sizeof(vm->patches));
	kvm_for_each_vcpu(i, vcpu, vm->kvm)
		memset(&to_epti(vcpu)->shadow, 0, sizeof(struct epti_vcpu_shadow));

	epti_zap_shadow_frames(vm);
	epti_remove_shadow_deps(vm);
}

/**
 * epti_invalidate_range() - Invalidate what depends on a range of page table entries
 * @vm: the VM's state
 * @start: the guest-physical start of the range
 * @length: the length in bytes
 *
 * Context: The caller holds vm->lock.
 */
void epti_invalidate_range(struct epti_vm *vm, gpa_t start, u64 length)
{
	lockdep_assert_held(&vm->lock);

	if (epti_revoke_dependent_grants(vm, start, length))
		epti_zap_shadow_state(vm);
}

/**
 * epti_invalidate_entry() - Invalidate what a change of one page table entry affects
 * @vm: the VM's state
 * @gpa: the entry's guest-physical address
 * @old_entry: the entry's current value
 * @new_entry: the value that is about to be written
 *
 * Context: The caller holds vm->lock.
 */
void epti_invalidate_entry(struct epti_vm *vm, gpa_t gpa, u64 old_entry, u64 new_entry)
{
	lockdep_assert_held(&vm->lock);

	if ((old_entry & EPTI_PTE_PRESENT) && ((old_entry ^ new_entry) & EPTI_WALK_DEP_BITS))
		epti_invalidate_range(vm, gpa, sizeof(u64));
}
