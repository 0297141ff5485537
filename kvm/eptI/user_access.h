/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of user_access.c. */
#ifndef __KVM_EPTI_USER_ACCESS_H
#define __KVM_EPTI_USER_ACCESS_H

#include "epti.h"

bool epti_expose_gdt(struct kvm_vcpu *vcpu, u64 va);
bool epti_emulate_port_io(struct kvm_vcpu *vcpu, int *r);
int epti_handle_user_access(struct kvm_vcpu *vcpu, const struct epti_violation *violation);

#endif
