# SPDX-License-Identifier: GPL-2.0
# Included by arch/x86/kvm/Makefile.

kvm-$(CONFIG_KVM_INTEL_EPTI) += epti/mmu.o

# These also build in user space, for the survey library and the unit tests.
epti-parsers := decoder.o templates.o walk.o insn_reader.o scan.o verw.o stubs.o gates.o \
	kpti.o access.o guest_linux.o areas.o snapshot.o verdict.o

# In layer order: an object uses only the symbols of those before it.
kvm-intel-$(CONFIG_KVM_INTEL_EPTI) += $(addprefix epti/, $(epti-parsers) \
	params.o vm.o status.o guest.o frames.o window.o frame_ring.o walk_deps.o \
	invalidate.o shadow.o tracking.o state.o offload.o trampolines.o ldt.o entries.o \
	patches.o writes.o audit.o fast_path.o unwind.o clearing.o detect.o user_access.o \
	main.o switch.o exemption.o vcpu.o exit.o control.o)
