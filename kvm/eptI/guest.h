/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of guest.c. */
#ifndef __KVM_EPTI_GUEST_H
#define __KVM_EPTI_GUEST_H

#include "epti.h"
#include "kpti.h"

bool epti_runs_os(struct kvm_vcpu *vcpu);
u64 epti_get_entry_point(struct kvm_vcpu *vcpu);
enum kvm_epti_reason epti_check_guest_mode(struct kvm_vcpu *vcpu);
bool epti_has_call_gates(struct kvm_vcpu *vcpu);
enum kvm_epti_reason epti_check_guest_layout(struct kvm_vcpu *vcpu);
bool epti_entry_loads_cr3(struct kvm_vcpu *vcpu);
enum epti_kpti epti_check_guest_kpti(struct kvm_vcpu *vcpu);

#endif
