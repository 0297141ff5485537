/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of invalidate.c. */
#ifndef __KVM_EPTI_INVALIDATE_H
#define __KVM_EPTI_INVALIDATE_H

#include "epti.h"

void epti_zap_shadow_state(struct epti_vm *vm);
void epti_invalidate_range(struct epti_vm *vm, gpa_t start, u64 length);
void epti_invalidate_entry(struct epti_vm *vm, gpa_t gpa, u64 old_entry, u64 new_entry);

#endif
