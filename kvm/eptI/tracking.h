/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of tracking.c. */
#ifndef __KVM_EPTI_TRACKING_H
#define __KVM_EPTI_TRACKING_H

#include "epti.h"

static inline bool epti_traps_cr3(struct epti_vm *vm)
{
	enum kvm_epti_tracking tracking = READ_ONCE(vm->tracking.mode);

	return tracking == KVM_EPTI_TRACKING_CR3 || tracking == KVM_EPTI_TRACKING_CR3_TARGET;
}

/* Record a CR3 load that caused a VM exit. */
static inline void epti_record_cr3_miss(struct epti_vcpu *epti, u64 cr3)
{
	epti->cr3.last_miss = cr3;
}

static inline void epti_set_loaded_cr3(struct epti_vcpu *epti, u64 cr3)
{
	WRITE_ONCE(epti->cr3.loaded, cr3);
}

void epti_init_tracking(struct epti_vm *vm);
void epti_link_l3(struct epti_vm *vm, struct epti_pml4 *pml4, unsigned int index, u64 entry);
void epti_rescan_pml4(struct epti_vm *vm, struct epti_pml4 *pml4);
bool epti_tracked_pml4s_valid(struct epti_vm *vm);
void epti_untrack_pml4(struct epti_vm *vm, struct epti_pml4 *pml4);
void epti_untrack_pml4_if_idle(struct kvm_vcpu *vcpu, struct epti_pml4 *pml4);
bool epti_try_unhide(struct epti_vm *vm, gfn_t gfn);
void epti_start_tracking(struct epti_vm *vm);
void epti_stop_tracking(struct epti_vm *vm);
void epti_set_cr3_exiting(struct kvm_vcpu *vcpu, bool enable, const u64 *targets);
void epti_sync_tracking(struct kvm_vcpu *vcpu);
void epti_revalidate_tracking(struct kvm_vcpu *vcpu);
void epti_try_ref_tracking(struct kvm_vcpu *vcpu);

#endif
