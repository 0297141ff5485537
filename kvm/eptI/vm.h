/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of vm.c. */
#ifndef __KVM_EPTI_VM_H
#define __KVM_EPTI_VM_H

#include "epti.h"

/* Make the vCPU's next VM entry take vm->lock and synchronize with the VM. */
static inline void epti_set_needs_sync(struct epti_vcpu *epti)
{
	epti->needs_sync = true;
}

static inline void epti_clear_needs_sync(struct epti_vcpu *epti)
{
	epti->needs_sync = false;
}

/* The VMM sets a policy under kvm->lock, or while the VM is being created. */
static inline void epti_assert_policy_locked(struct kvm *kvm)
{
	lockdep_assert(lockdep_is_held(&kvm->lock) || !kvm->created_vcpus);
}

void epti_request_sync(struct epti_vm *vm);
void epti_request_restart(struct epti_vm *vm);
bool epti_consume_restart(struct epti_vm *vm);
void epti_request_recheck(struct epti_vm *vm);
bool epti_consume_recheck(struct epti_vm *vm);
void epti_record_oom(struct epti_vm *vm);
bool epti_consume_oom(struct epti_vm *vm);
void epti_schedule_audit(struct epti_vm *vm);
struct epti_addr_space epti_get_physical_space(struct epti_vm *vm);
struct epti_addr_space epti_get_addr_space(struct kvm_vcpu *vcpu);

#endif
