/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of entries.c. */
#ifndef __KVM_EPTI_ENTRIES_H
#define __KVM_EPTI_ENTRIES_H

#include "epti.h"

u64 epti_get_call_stubs_va(struct kvm_vcpu *vcpu);
void epti_add_entry_points(struct kvm_vcpu *vcpu, struct epti_scan *scan, bool all_gates);
void epti_build_shadow_idt(struct kvm_vcpu *vcpu);
void epti_redirect_entries(struct kvm_vcpu *vcpu);
void epti_sync_calls(struct kvm_vcpu *vcpu);

#endif
