/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of walk_deps.c. */
#ifndef __KVM_EPTI_WALK_DEPS_H
#define __KVM_EPTI_WALK_DEPS_H

#include "epti.h"

/* The bits of a page table entry that a walk dependency covers. */
#define EPTI_WALK_DEP_BITS	(EPTI_PTE_PRESENT | EPTI_PTE_WRITABLE | EPTI_PTE_USER | \
				 EPTI_PTE_LARGE | EPTI_PTE_ADDRESS | EPTI_PTE_PKEY | EPTI_PTE_NX)

void epti_init_walk_deps(struct epti_vm *vm);
bool epti_walk_deps_valid(struct epti_vm *vm);
bool epti_add_walk_dep(struct kvm_vcpu *vcpu, u64 va, const struct epti_walk *walk);
bool epti_add_shadow_dep(struct kvm_vcpu *vcpu, u64 va, struct epti_walk *walk);
void epti_grant_exec(struct kvm_vcpu *vcpu, u64 va, const struct epti_walk *walk);
void epti_revoke_exec(struct epti_vm *vm, gfn_t gfn);
void epti_revoke_writable_grants(struct kvm_vcpu *vcpu);
bool epti_revoke_dependent_grants(struct epti_vm *vm, gpa_t start, u64 length);
void epti_remove_all_deps(struct epti_vm *vm);
void epti_remove_shadow_deps(struct epti_vm *vm);

#endif
