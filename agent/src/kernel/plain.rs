/// Lets aya carry a type that `bytemuck` has proved to be plain data.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

#[expect(unsafe_code, reason = "aya has a marker trait of its own")]
// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}
