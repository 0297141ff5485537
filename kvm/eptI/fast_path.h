/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of fast_path.c. */
#ifndef __KVM_EPTI_FAST_PATH_H
#define __KVM_EPTI_FAST_PATH_H

#include "epti.h"

bool epti_install_trampolines(struct kvm_vcpu *vcpu, const struct epti_scan *scan);
bool epti_sync_entry_area(struct kvm_vcpu *vcpu);

#endif
