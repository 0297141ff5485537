/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of status.c. */
#ifndef __KVM_EPTI_STATUS_H
#define __KVM_EPTI_STATUS_H

#include "epti.h"

static inline void epti_count_repair(struct epti_vm *vm)
{
	++vm->kvm->stat.epti_repairs;
}

int epti_create_log(struct kvm *kvm);
void epti_destroy_log(struct kvm *kvm);
void epti_set_reason(struct epti_vm *vm, enum kvm_epti_reason reason);
void epti_set_exemptions_used(struct epti_vm *vm, bool used);
bool epti_policy_blocks(const struct epti_policy *policy, enum kvm_epti_reason reason);
void epti_report_detached(struct kvm *kvm, const struct epti_policy *policy);
void epti_report_status(struct epti_vm *vm);
void epti_read_status(struct kvm *kvm, struct kvm_epti_status *status);
int epti_set_eventfd(struct kvm *kvm, int fd);

#endif
