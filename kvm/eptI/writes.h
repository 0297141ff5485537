/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of writes.c. */
#ifndef __KVM_EPTI_WRITES_H
#define __KVM_EPTI_WRITES_H

#include "epti.h"

void epti_set_accessed_dirty(struct kvm_vcpu *vcpu, const struct epti_walk *walk, gfn_t gfn,
			     bool dirty);
int epti_handle_write(struct kvm_vcpu *vcpu, const struct epti_violation *violation);

#endif
