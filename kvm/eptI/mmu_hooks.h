/* SPDX-License-Identifier: GPL-2.0 */
/* The hooks that KVM's MMU calls. */
#ifndef __KVM_EPTI_MMU_HOOKS_H
#define __KVM_EPTI_MMU_HOOKS_H

#include "../mmu/mmu_internal.h"
#include "../mmu/spte.h"
#include "views.h"

#define SPTE_EPT_USER_EXECUTABLE_MASK	BIT_ULL(10)

/* Under MBEC that bit alone makes an entry present. */
static_assert(!(FROZEN_SPTE & SPTE_EPT_USER_EXECUTABLE_MASK));

union kvm_mmu_page_role __kvm_epti_get_root_role(struct kvm_vcpu *vcpu,
						 union kvm_mmu_page_role role);
void __kvm_epti_load_spare_roots(struct kvm_vcpu *vcpu);
void __kvm_epti_put_spare_roots(struct kvm_vcpu *vcpu);
int __kvm_epti_faultin_pfn(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault);
int __kvm_epti_constrain_fault(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault);

/*
 * Under MBEC, user pages need a separate execute bit, which the kernel views
 * leave clear.  Without MBEC the CPU ignores that bit.
 */
static inline u64 spte_set_user_exec(u64 spte, union kvm_mmu_page_role role)
{
	if (epti_view_runs_user_code(role.epti_view) && (spte & SPTE_EPT_EXECUTABLE_MASK))
		spte |= SPTE_EPT_USER_EXECUTABLE_MASK;
	return spte;
}

static inline union kvm_mmu_page_role kvm_epti_get_root_role(struct kvm_vcpu *vcpu,
							     union kvm_mmu_page_role role)
{
	if (!epti_has_views(vcpu) || role.smm || role.guest_mode)
		return role;
	return __kvm_epti_get_root_role(vcpu, role);
}

static inline void kvm_epti_load_spare_roots(struct kvm_vcpu *vcpu)
{
	if (epti_root_is_view(vcpu))
		__kvm_epti_load_spare_roots(vcpu);
}

static inline void kvm_epti_put_spare_roots(struct kvm_vcpu *vcpu)
{
	if (epti_enabled(vcpu))
		__kvm_epti_put_spare_roots(vcpu);
}

/* Like kvm_faultin_pfn(), or returns RET_PF_INVALID if a memslot backs the page. */
static inline int kvm_epti_faultin_pfn(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault)
{
	return epti_root_is_view(vcpu) ? __kvm_epti_faultin_pfn(vcpu, fault) : RET_PF_INVALID;
}

static inline int kvm_epti_constrain_fault(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault)
{
	if (!epti_root_is_view(vcpu))
		return RET_PF_CONTINUE;
	return __kvm_epti_constrain_fault(vcpu, fault);
}

/* make_spte() needs a memslot, and does not support execute-only SPTEs. */
static inline u64 kvm_epti_make_private_spte(struct kvm_mmu_page *sp, struct kvm_page_fault *fault)
{
	u64 spte = SPTE_MMU_PRESENT_MASK | SPTE_TDP_AD_DISABLED | shadow_present_mask |
		   (X86_MEMTYPE_WB << VMX_EPT_MT_EPTE_SHIFT) | VMX_EPT_IPAT_BIT |
		   pfn_to_hpa(fault->pfn);

	if (!(fault->epti_denied & ACC_USER_MASK))
		spte |= SPTE_EPT_READABLE_MASK;
	if (!(fault->epti_denied & ACC_WRITE_MASK))
		spte |= PT_WRITABLE_MASK | shadow_host_writable_mask | shadow_mmu_writable_mask;
	if (!(fault->epti_denied & ACC_EXEC_MASK))
		spte |= SPTE_EPT_EXECUTABLE_MASK;

	return spte_set_user_exec(spte, sp->role);
}

#endif
