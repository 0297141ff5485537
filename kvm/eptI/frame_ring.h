/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of frame_ring.c. */
#ifndef __KVM_EPTI_FRAME_RING_H
#define __KVM_EPTI_FRAME_RING_H

#include "epti.h"

bool epti_ring_has_frame(struct epti_vm *vm, enum epti_ring_type type, gfn_t gfn);
bool epti_ring_accepts_frames(struct epti_vm *vm, enum epti_ring_type type);
bool epti_add_ring_frame(struct epti_vm *vm, enum epti_ring_type type, gfn_t gfn);
void epti_remove_ring_frame(struct epti_vm *vm, gfn_t gfn, u8 type_mask);
void epti_clear_ring(struct epti_vm *vm, enum epti_ring_type type);

#endif
