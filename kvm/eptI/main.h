/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of main.c. */
#ifndef __KVM_EPTI_MAIN_H
#define __KVM_EPTI_MAIN_H

#include "epti.h"

struct epti_vm *epti_attach_vm(struct kvm *kvm);

#endif
