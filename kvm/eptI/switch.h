/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of switch.c. */
#ifndef __KVM_EPTI_SWITCH_H
#define __KVM_EPTI_SWITCH_H

#include "epti.h"

void epti_switch_view(struct kvm_vcpu *vcpu, enum epti_view view);
void epti_bypass_patches(struct kvm_vcpu *vcpu);
void epti_end_step(struct kvm_vcpu *vcpu);
void epti_set_patches_enabled(struct kvm_vcpu *vcpu, bool enable);

#endif
