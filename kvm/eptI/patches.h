/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of patches.c. */
#ifndef __KVM_EPTI_PATCHES_H
#define __KVM_EPTI_PATCHES_H

#include "epti.h"

bool epti_is_within_patch(struct epti_vm *vm, u64 rip);
bool epti_patch_clearing_sites(struct kvm_vcpu *vcpu, const struct epti_scan *scan);
void epti_patch_sites(struct kvm_vcpu *vcpu, const struct epti_scan *scan);

#endif
