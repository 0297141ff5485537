/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of audit.c. */
#ifndef __KVM_EPTI_AUDIT_H
#define __KVM_EPTI_AUDIT_H

#include "epti.h"

void epti_recheck_guest_memory(struct epti_vm *vm);
void epti_init_audit(struct epti_vm *vm);
void epti_create_audit_file(struct epti_vm *vm);
void epti_cancel_audit(struct epti_vm *vm);

#endif
