/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of window.c. */
#ifndef __KVM_EPTI_WINDOW_H
#define __KVM_EPTI_WINDOW_H

#include "epti.h"

static inline gfn_t epti_get_guard_gfn(struct epti_vm *vm)
{
	return vm->window.base_gfn;
}

static inline bool epti_in_window(struct epti_vm *vm, gfn_t gfn)
{
	return gfn - READ_ONCE(vm->window.base_gfn) < EPTI_WINDOW_PAGES;
}

void epti_init_window(struct epti_vm *vm);
bool epti_window_is_free(struct epti_vm *vm, gfn_t window_gfn);
gfn_t epti_find_window(struct epti_vm *vm);
void epti_configure_views(struct epti_vm *vm, enum epti_exec_control exec_control,
			  gfn_t window_gfn);
void epti_relocate_window(struct epti_vm *vm);
bool epti_walk_enters_window(struct epti_vm *vm, const struct epti_walk *walk);

#endif
