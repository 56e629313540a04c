// Autograd asks a tensor's device for streams and events, and aborts if CUDA cannot answer.
// These two classes answer for a GPU that does nothing.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kGpu(c10::kCUDA, 0);

struct IdleGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static c10::Stream only() { return c10::Stream(c10::Stream::DEFAULT, kGpu); }

  c10::Device getDevice() const override { return kGpu; }
  c10::Device exchangeDevice(c10::Device) const override { return kGpu; }
  c10::Stream getStream(c10::Device) const noexcept override { return only(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only(); }
  void block(void*, const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
};

struct IdleHooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};

}  // namespace

// It is called after torch is loaded, so that it also replaces what a CUDA build registers.
extern "C" void install() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].store(new IdleGuard);
}

static const bool hooks_are_registered = [] {
  auto create = [](at::CUDAHooksArgs) { return std::make_unique<IdleHooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", create, c10::REGISTRY_PREFERRED);
  return true;
}();
