// SPDX-License-Identifier: GPL-2.0
/* The kernel's instruction decoder, which it does not export to modules. */
#include "../../lib/inat.c"
#include "../../lib/insn.c"
