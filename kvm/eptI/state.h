/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of state.c. */
#ifndef __KVM_EPTI_STATE_H
#define __KVM_EPTI_STATE_H

#include "epti.h"

static inline bool epti_uses_views(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	if (epti_has_window(vm))
		return epti_has_four_levels(vcpu) && !is_smm(vcpu);
	return READ_ONCE(vm->state.phase) == EPTI_PROBING && is_paging(vcpu) && !is_smm(vcpu);
}

/* Buffer clearing needs the views too: only they intercept every return to user mode. */
static inline bool epti_policy_needs_views(const struct epti_policy *policy)
{
	return !policy->meltdown_off_reason || !policy->mds_off_reason;
}

/* Whether every return to user mode must have a VERW at its exit site, or one of EPTI's. */
static inline bool epti_policy_forces_clearing(const struct epti_policy *policy)
{
	return policy->mds == KVM_EPTI_MDS_CLEAR || (policy->offload & KVM_EPTI_OFFLOAD_MDS);
}

void epti_reset_state(struct epti_vm *vm);
void epti_deactivate(struct epti_vm *vm, enum kvm_epti_reason reason);
void epti_reject_guest(struct epti_vm *vm, enum kvm_epti_reason reason);
void epti_activate(struct epti_vm *vm, gfn_t window_gfn);
void epti_enter_clearing(struct epti_vm *vm);
void epti_abort_clearing(struct epti_vm *vm);
void epti_apply_policy(struct epti_vm *vm, const struct epti_policy *policy);
bool epti_claim_kpti_probe(struct kvm_vcpu *vcpu);
void epti_record_guest_clears(struct epti_vm *vm, bool clears);

#endif
