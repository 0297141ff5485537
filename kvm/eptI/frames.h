/* SPDX-License-Identifier: GPL-2.0 */
/* The interface of frames.c. */
#ifndef __KVM_EPTI_FRAMES_H
#define __KVM_EPTI_FRAMES_H

#include "epti.h"

void epti_init_frames(struct epti_vm *vm);
void epti_destroy_frames(struct epti_vm *vm);
struct page *epti_alloc_page(struct epti_vm *vm, struct list_head *page_list);
struct epti_frame *epti_find_frame(struct epti_vm *vm, gfn_t gfn);
bool epti_has_frames(struct epti_vm *vm);
struct epti_frame *epti_get_frame(struct epti_vm *vm, gfn_t gfn);
bool epti_frame_is_write_tracked(const struct epti_frame *frame);
void epti_update_frame(struct epti_vm *vm, struct epti_frame *frame);
void epti_free_unused_frames(struct epti_vm *vm);
u32 epti_checksum_frame(struct epti_vm *vm, gfn_t gfn);
void epti_track_content(struct epti_vm *vm, struct epti_frame *frame);
bool epti_replace_frame(struct epti_vm *vm, enum epti_view view, gfn_t gfn, struct page *page,
			u8 access);
void epti_zap_shadow_frames(struct epti_vm *vm);

#endif
