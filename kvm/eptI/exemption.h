/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of exemption.c. */
#ifndef __KVM_EPTI_EXEMPTION_H
#define __KVM_EPTI_EXEMPTION_H

#include "epti.h"

bool epti_sync_exemption(struct kvm_vcpu *vcpu);
void epti_stop_exemption(struct kvm_vcpu *vcpu);
void epti_update_exemption(struct kvm_vcpu *vcpu, bool in_user_mode);
void epti_handle_exempt_cr3_load(struct kvm_vcpu *vcpu, u64 operand);

#endif
