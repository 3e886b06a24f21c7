//! From the objects of `net/http` to the descriptors of their connections. HTTP/2 has other objects, and is not seen.

use bytemuck::{Pod, Zeroable};

use super::Walker;
use crate::{context::Miss, memory::Memory};

/// The most calls between `(*conn).serve` and the start of the server span.
const STACK_LIMIT: u32 = 96;
/// The most pointers between a `net.Conn` and its `netFD`.
const WRAPPER_LIMIT: u32 = 6;

/// A request that an HTTP/1 server is working on.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Served {
    /// The address and value of `conn.curReq`, which lasts until the response has been written.
    slot: u64,
    response: u64,
    /// The address of the flag that a handler has taken the connection, which leaves `curReq` set.
    hijacked: u64,
}

impl Served {
    #[inline(always)]
    pub fn lasts(&self, memory: &impl Memory) -> bool {
        memory.word(self.slot, 0) == Ok(self.response) && memory.at(self.hijacked, 0) == Ok(0u8)
    }
}

impl<M: Memory> Walker<'_, M> {
    /// The descriptor of a `persistConn`.
    #[inline(always)]
    pub fn client_descriptor(&self, connection: u64) -> Result<u64, Miss> {
        self.descriptor(connection.wrapping_add(self.layout.http.client_connection.into()))
    }

    /// The request that the goroutine with this frame serves, and its descriptor.
    #[inline(always)]
    pub fn served(&self, anchor: u64, frame_pointer: u64) -> Result<(Served, u64), Miss> {
        let (memory, layout) = (self.memory, &self.layout.http);
        if layout.serve.length == 0 {
            return Err(Miss::NoSpan);
        }
        let mut state = [frame_pointer, 0];
        memory.repeat(STACK_LIMIT, &mut state, |[frame, found], _| {
            let [outer, return_address] = memory.at(*frame, 0).unwrap_or([0; 2]);
            (*frame, *found) = (outer, layout.serve.holds(anchor, return_address).into());
            *found == 0 && outer != 0
        });
        let [frame, 1] = state else {
            return Err(Miss::NoSpan);
        };
        // A function spills its receiver to the place above its return address.
        let server = memory.word(frame, 16)?;
        let slot = server.wrapping_add(layout.server_request.into());
        let response = memory.word(slot, 0)?;
        let served = Served {
            slot,
            response,
            hijacked: server.wrapping_add(layout.server_hijacked.into()),
        };
        if memory.word(response, layout.response_server)? != server || !served.lasts(memory) {
            return Err(Miss::NoSpan);
        }
        let descriptor = self.descriptor(server.wrapping_add(layout.server_connection.into()))?;
        Ok((served, descriptor))
    }

    /// `TCPConn` and `UnixConn` start with a pointer to their `netFD`. `tls.Conn`, and most other wrappers, start with
    /// the `net.Conn` that they wrap.
    #[inline(always)]
    fn descriptor(&self, interface: u64) -> Result<u64, Miss> {
        const NONE: u64 = u64::MAX;
        let mut state = [self.memory.word(interface, 8)?, NONE];
        self.memory
            .repeat(WRAPPER_LIMIT, &mut state, |[object, found], _| {
                let Ok([first, second]) = self.memory.at::<[u64; 2]>(*object, 0) else {
                    return false;
                };
                (*object, *found) = (second, self.net_descriptor(first).unwrap_or(NONE));
                *found == NONE
            });
        match state {
            [_, NONE] => Err(Miss::NoSpan),
            [_, descriptor] => Ok(descriptor),
        }
    }

    /// A `netFD` is known by the poller's record that it points to, which repeats its descriptor.
    #[inline(always)]
    fn net_descriptor(&self, candidate: u64) -> Result<u64, Miss> {
        let (memory, layout) = (self.memory, &self.layout.http);
        let descriptor = memory.word(candidate, layout.net_descriptor)?;
        let poller = memory.word(candidate, layout.net_poller)?;
        let repeated = memory.word(poller, layout.poller_descriptor)?;
        if repeated == descriptor && (1..1 << 31).contains(&descriptor) {
            Ok(descriptor)
        } else {
            Err(Miss::NoSpan)
        }
    }
}
