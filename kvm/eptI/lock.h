/* SPDX-License-Identifier: GPL-2.0 */
/* vm->lock, and its guard.  The locking rules are at the top of epti.h. */
#ifndef __KVM_EPTI_LOCK_H
#define __KVM_EPTI_LOCK_H

#include "epti.h"
#include "frames.h"

/*
 * In postcopy, the holder can wait for a page for as long as the link is down.
 * A killable wait is not reported as a hang, and killing the VMM ends both waits.
 */
static inline void epti_lock(struct epti_vm *vm)
{
	if (mutex_lock_killable(&vm->lock))
		mutex_lock(&vm->lock);
}

/* Invalidates every pointer to a struct epti_frame that the caller holds. */
static inline void epti_unlock(struct epti_vm *vm)
{
	if (!list_empty(&vm->frames.unused))
		epti_free_unused_frames(vm);
	mutex_unlock(&vm->lock);
}

DEFINE_GUARD(epti_vm, struct epti_vm *, epti_lock(_T), epti_unlock(_T))

#endif
