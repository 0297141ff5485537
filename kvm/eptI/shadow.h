/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of shadow.c. */
#ifndef __KVM_EPTI_SHADOW_H
#define __KVM_EPTI_SHADOW_H

#include "epti.h"

/* Why an upper-half page translates in the user view.  This is the allow-list. */
enum epti_exposure {
	EPTI_EXPOSED_STUBS,
	EPTI_EXPOSED_ENTRY_AREA,
	EPTI_EXPOSED_SHADOW_IDT,
	EPTI_EXPOSED_SHADOW_TSS,
	EPTI_EXPOSED_GDT,
	EPTI_EXPOSED_LDT_COPY,
	EPTI_EXPOSED_USER_PAGE,
};

/* Each shadow leaf records its enum epti_exposure, in bits that the CPU ignores. */
#define EPTI_PTE_EXPOSURE_MASK		GENMASK_ULL(11, 9)
#define EPTI_PTE_EXPOSURE(exposure)	FIELD_PREP(EPTI_PTE_EXPOSURE_MASK, exposure)

typedef void (*epti_exposure_fn)(void *data, u64 va, enum epti_exposure exposure);

u64 *epti_get_free_shadow_pte(struct kvm_vcpu *vcpu, u64 va);
void epti_set_shadow_pte(struct epti_vm *vm, u64 *entry, gfn_t gfn, u64 flags);
void epti_clear_shadow_pte(struct epti_vm *vm, u64 *entry);
bool epti_map_shadow_page(struct kvm_vcpu *vcpu, u64 va, gfn_t gfn, u64 flags);
bool epti_write_shadow(struct kvm_vcpu *vcpu, u64 va, const void *data, size_t length,
		       enum epti_exposure exposure);
void epti_shadow_supervisor_range(struct kvm_vcpu *vcpu, u64 va);
void epti_shadow_absent_page(struct kvm_vcpu *vcpu, u64 va);
void epti_list_exposures(struct epti_vm *vm, epti_exposure_fn visit, void *data);

#endif
