/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of trampolines.c. */
#ifndef __KVM_EPTI_TRAMPOLINES_H
#define __KVM_EPTI_TRAMPOLINES_H

#include "epti.h"
#include "addresses.h"
#include "shadow.h"

/* Stack on the guard frame: a push causes an EPT violation. */
#define EPTI_TRAP_STACK		(EPTI_CODE_BASE + PAGE_SIZE)

static inline struct epti_entry_area *epti_get_entry_area(struct epti_vcpu *epti)
{
	return page_address(epti->area.page) + EPTI_AREA_OFFSET -
	       offsetof(struct epti_entry_area, rax);
}

static inline u64 epti_get_area_alias_va(struct kvm_vcpu *vcpu)
{
	return EPTI_AREA_ALIASES + vcpu->vcpu_idx * PAGE_SIZE + EPTI_AREA_OFFSET;
}

/* Record whether the GS base is known to be the kernel's at the next VM entry. */
static inline void epti_set_in_kernel_gs(struct epti_vcpu *epti, bool in_kernel_gs)
{
	epti->area.in_kernel_gs = in_kernel_gs;
}

static inline void epti_clear_kernel_gs(struct epti_vcpu *epti)
{
	epti->area.kernel_gs = 0;
}

static inline void epti_record_slow_returns(struct epti_vm *vm)
{
	vm->trampolines.has_slow_returns = vm->trampolines.installed;
}

void epti_refresh_l3(struct epti_vm *vm);
bool epti_map_code(struct kvm_vcpu *vcpu, u64 va, struct page *page);
bool epti_map_data(struct kvm_vcpu *vcpu, u64 va, struct page *page, enum epti_exposure exposure);
bool epti_track_source(struct kvm_vcpu *vcpu, u64 va, struct epti_walk *walk);
bool epti_checksums_valid(struct epti_vm *vm);
bool epti_has_top_l3_loaded(struct kvm_vcpu *vcpu);
void epti_update_kernel_gs(struct kvm_vcpu *vcpu);
bool epti_map_entry_area(struct kvm_vcpu *vcpu);
void epti_plan_entry_areas(struct kvm_vcpu *vcpu);
bool epti_copy_top_l3(struct kvm_vcpu *vcpu);

#endif
