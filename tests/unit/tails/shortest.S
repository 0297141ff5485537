/* SPDX-License-Identifier: GPL-2.0 */
/* A seed for the scanner's fuzzer, in which nearly any insertion lengthens the tail. */
	swapgs
	xchgw	%ax, %ax
	iretq
