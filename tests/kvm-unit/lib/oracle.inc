/* SPDX-License-Identifier: GPL-2.0 */
/* lab/guest/oracle.h for assembly. The arguments are in RDI and RSI. */
#define ORACLE_OP_READ	2
#define ORACLE_OP_ARM	5

.macro oracle_call op
	mov	$0x49545045, %eax
	mov	$0x2142414c, %edx
	mov	$\op, %ecx
	rdtsc
.endm
