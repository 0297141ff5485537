/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of clearing.c. */
#ifndef __KVM_EPTI_CLEARING_H
#define __KVM_EPTI_CLEARING_H

#include "epti.h"

void epti_check_guest_clearing(struct kvm_vcpu *vcpu, const struct epti_scan *scan);
bool epti_start_clearing(struct kvm_vcpu *vcpu);

#endif
