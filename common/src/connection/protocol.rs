//! The little that ownership must know of a connection's protocol. None of these bytes leaves the kernel.

use crate::{
    context::Miss,
    memory::{Memory, Prefix},
};

/// RFC 9113, sections 3.4, 4.1 and 6.
const HTTP2_PREFACE: Prefix = Prefix::of("PRI * HTTP/2.0\r\n");
const FRAME_HEADER: u64 = 9;
const HEADERS_FRAME: u8 = 1;
const SETTINGS_FRAME: u8 = 4;
/// RFC 8446, sections 4.1.2 and 5.1, and RFC 7301.
const TLS_CHANGE_CIPHER: u8 = 20;
const TLS_HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SESSION_ID: u32 = 43;
const ALPN: u16 = 16;
const EXTENSION_LIMIT: u32 = 64;
const PROTOCOL_LIMIT: u32 = 16;

/// The first buffer of a read or a write.
pub struct Bytes<'a, M> {
    pub memory: &'a M,
    pub address: u64,
    pub length: u64,
}

impl<M: Memory> Bytes<'_, M> {
    /// Whether they start an HTTP/1 response after which the connection still speaks HTTP.
    #[inline(always)]
    pub(super) fn start_final_response(&self) -> bool {
        matches!(
            self.at::<[u8; 10]>(0),
            Ok([b'H', b'T', b'T', b'P', b'/', b'1', _, _, b' ', b'2'..=b'5'])
        )
    }

    #[inline(always)]
    pub(super) fn start_http2(&self) -> bool {
        self.memory.prefix(self.address, self.length) == Ok(HTTP2_PREFACE)
            || self.start_http2_frame() == Ok(true)
    }

    #[inline(always)]
    pub(super) fn start_tls_handshake(&self) -> bool {
        matches!(
            self.at::<[u8; 2]>(0),
            Ok([TLS_HANDSHAKE | TLS_CHANGE_CIPHER, 3])
        )
    }

    /// A connection that was opened before tracing began shows a request's first frame, or a server's.
    #[inline(always)]
    fn start_http2_frame(&self) -> Result<bool, Miss> {
        let [high, middle, low, kind, _flags, a, b, c, d] = self.at::<[u8; 9]>(0)?;
        let length = u64::from(u32::from_be_bytes([0, high, middle, low]));
        let stream = u32::from_be_bytes([a, b, c, d]);
        let plausible = match kind {
            HEADERS_FRAME => length != 0 && stream & 0x8000_0001 == 1,
            SETTINGS_FRAME => stream == 0,
            _ => false,
        };
        Ok(plausible && length + FRAME_HEADER <= self.length)
    }

    /// Whether they are a TLS client's hello with HTTP/2 among its protocols. The server's choice is encrypted.
    #[inline(always)]
    pub(super) fn offer_http2(&self) -> Result<bool, Miss> {
        let [TLS_HANDSHAKE, _, _, _, _, CLIENT_HELLO] = self.at::<[u8; 6]>(0)? else {
            return Ok(false);
        };
        let suites = SESSION_ID + 1 + u32::from(self.at::<u8>(SESSION_ID)?);
        let compression = suites + 2 + u32::from(u16::from_be(self.at(suites)?));
        let mut place = compression + 1 + u32::from(self.at::<u8>(compression)?) + 2;
        self.memory.repeat(EXTENSION_LIMIT, &mut place, |place, _| {
            let Ok([kind, length]) = self.at::<[u16; 2]>(*place) else {
                return false;
            };
            let found = u16::from_be(kind) == ALPN;
            *place = place.wrapping_add(if found {
                0
            } else {
                4 + u32::from(u16::from_be(length))
            });
            !found
        });
        let [kind, length] = self.at::<[u16; 2]>(place)?;
        if u16::from_be(kind) != ALPN {
            return Ok(false);
        }
        let end = place.wrapping_add(4 + u32::from(u16::from_be(length)));
        let mut state = [place.wrapping_add(6), 0];
        self.memory
            .repeat(PROTOCOL_LIMIT, &mut state, |[place, found], _| {
                let name = self.at::<[u8; 3]>(*place).unwrap_or([u8::MAX; 3]);
                *found = matches!(name, [2, b'h', b'2']).into();
                *place = place.wrapping_add(1 + u32::from(name[0]));
                *found == 0 && *place < end
            });
        Ok(state[1] != 0)
    }

    #[inline(always)]
    fn at<T: bytemuck::Pod>(&self, offset: u32) -> Result<T, Miss> {
        if u64::from(offset) + size_of::<T>() as u64 > self.length {
            return Err(Miss::TooLarge);
        }
        self.memory.at(self.address, offset)
    }
}
