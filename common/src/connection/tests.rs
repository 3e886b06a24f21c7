use super::*;
use crate::memory::FakeMemory;

const THREAD: u32 = 5;

/// Spans are numbered from 1, and the odd ones are sampled. 0 is none.
#[derive(Default)]
struct Rig {
    memory: FakeMemory,
    spans: Vec<(Parent, Witness)>,
}

impl Rig {
    fn new() -> Self {
        let mut rig = Self::default();
        for span_id in 0..8 {
            let witness = Witness([[rig.memory.add_words(&[0]), 0]; 4]);
            rig.spans.push((
                Parent {
                    trace_id: [span_id; 2],
                    span_id,
                    resource: 0,
                },
                witness,
            ));
        }
        rig
    }

    fn caller(&self, span: u64) -> Caller<'_> {
        let (parent, witness) = &self.spans[span as usize];
        Caller {
            worker: Worker { task: 1, span },
            thread: THREAD,
            sampled: (span % 2 == 1).then_some((parent, witness)),
        }
    }

    fn handled(&self, span: usize, when: u64) -> Handled {
        let (parent, witness) = self.spans[span];
        Handled {
            when,
            parent,
            witness,
        }
    }

    fn end(&mut self, span: usize) {
        self.memory.set(self.spans[span].1.0[0][0], 0, 1);
    }

    fn loop_reads(&self, connection: &mut Connection) -> Whose {
        connection.receive_reply(&self.memory, &self.caller(0), true)
    }
}

fn with_bytes<T>(text: &[u8], work: impl FnOnce(Bytes<FakeMemory>) -> T) -> T {
    let mut memory = FakeMemory::default();
    let address = memory.add(text);
    work(Bytes {
        memory: &memory,
        address,
        length: text.len() as u64,
    })
}

fn is_multiplexed(text: &[u8]) -> bool {
    with_bytes(text, |bytes| {
        bytes.start_http2() || bytes.offer_http2() == Ok(true)
    })
}

fn client_hello(protocols: &[u8]) -> Vec<u8> {
    let length = protocols.len() as u8;
    let head = [
        &[22, 3, 1, 2, 0, 1, 0, 1, 252, 3, 3][..],
        &[7; 32],
        &[2, 9, 9],
        &[0, 2, 19, 1],
        &[1, 0],
        &[1, 0],
    ];
    let server_name = [0, 0, 0, 5, 0, 16, 2, b'h', b'2'];
    let alpn = [0, 16, 0, length + 2, 0, length];
    [
        &head.concat()[..],
        &server_name,
        &alpn,
        protocols,
        b"\x02h2\0",
    ]
    .concat()
}

#[test]
fn a_pools_replies_go_to_each_user_in_turn_or_to_nobody() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let user = random.u64(..8);
        for _ in 0..random.u8(1..3) {
            assert_eq!(connection.send_request(&rig.caller(user)), Whose::Caller);
        }
        for _ in 0..random.u8(1..3) {
            let owner = (rig.loop_reads(&mut connection) == Whose::Owner)
                .then_some(connection.owner.span_id);
            assert_eq!(owner, (user % 2 == 1).then_some(user));
        }
    }
}

#[test]
fn two_unanswered_writers_silence_a_loops_reads_for_good_but_not_a_threads_own() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    connection.send_request(&rig.caller(2));
    connection.send_request(&rig.caller(4));
    for _ in 0..2 {
        assert_eq!(rig.loop_reads(&mut connection), Whose::Shared);
        assert_eq!(connection.send_request(&rig.caller(1)), Whose::Caller);
    }
    assert_eq!(
        connection.receive_reply(&rig.memory, &rig.caller(1), false),
        Whose::Caller
    );
}

#[test]
fn another_threads_loop_does_not_read_for_the_writer() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    connection.send_request(&Caller {
        thread: THREAD + 1,
        ..rig.caller(1)
    });
    assert_eq!(rig.loop_reads(&mut connection), Whose::Nobody);
}

#[test]
fn only_a_final_http_response_outlasts_its_span() {
    for (reply, after_the_end) in [
        ("HTTP/1.1 200 OK", Whose::OwnerOfRest),
        ("HTTP/1.1 101 Switching Protocols", Whose::Nobody),
        ("+subscribed to all", Whose::Nobody),
    ] {
        let (mut rig, mut connection) = (Rig::new(), Connection::zeroed());
        connection.send_request(&rig.caller(1));
        assert!(with_bytes(reply.as_bytes(), |bytes| connection
            .received(Some(bytes), false)));
        rig.end(1);
        assert_eq!(rig.loop_reads(&mut connection), after_the_end);
        assert!(!connection.received(None::<Bytes<FakeMemory>>, true));
    }
}

#[test]
fn a_response_goes_to_the_span_handled_since_its_request_until_the_next_is_read() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    let server = rig.caller(0);
    connection.receive_request(&server, false, || 10);
    assert!(!connection.is_answered_by(&server, &rig.handled(3, 9)));
    connection.receive_request(&server, true, || 12);
    let handled = rig.handled(1, 11);
    assert!(connection.is_answered_by(&server, &handled));

    assert_eq!(
        connection.send_response(&server, Some(&handled)),
        Whose::Owner
    );
    assert_eq!(connection.send_response(&server, None), Whose::Owner);
    assert_eq!(connection.owner.span_id, 1);
    connection.receive_request(&server, false, || 13);
    assert!(!connection.is_answered_by(&server, &handled));
    assert_eq!(connection.send_response(&server, None), Whose::Caller);
}

#[test]
fn writes_in_no_span_are_the_last_writers_only_as_far_as_the_bytes_that_it_left_over() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    connection.send_response(&rig.caller(1), None);
    assert!(connection.sent(100, 40, false));
    for (moved, is_own) in [(50, true), (50, false)] {
        assert_eq!(
            connection.send_response(&rig.caller(0), None),
            Whose::OwnerOfRest
        );
        assert_eq!(connection.sent(1000, moved, true), is_own);
    }
    assert_eq!(
        connection.send_response(&rig.caller(0), None),
        Whose::Caller
    );
}

#[test]
fn a_task_at_the_address_of_a_handler_does_not_answer_an_answered_request() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    connection.receive_request(&rig.caller(0), true, || 10);
    connection.send_response(&rig.caller(0), None);
    assert!(!connection.is_answered_by(&rig.caller(0), &rig.handled(1, 11)));
}

#[test]
fn a_span_at_the_address_of_an_unanswered_one_is_another_writer() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    connection.send_request(&rig.caller(1));
    connection.send_request(&Caller {
        worker: rig.caller(1).worker,
        ..rig.caller(3)
    });
    assert_eq!(rig.loop_reads(&mut connection), Whose::Shared);
}

fn write(rig: &Rig, connection: &mut Connection, span: u64, text: &[u8]) -> Whose {
    with_bytes(text, |bytes| connection.recognise(|| Some(bytes)));
    connection.send_request(&rig.caller(span))
}

#[test]
fn the_last_write_of_a_handshake_is_no_unanswered_request() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    write(&rig, &mut connection, 1, &client_hello(b"\x08http/1.1"));
    rig.loop_reads(&mut connection);
    write(&rig, &mut connection, 1, b"\x14\x03\x03");
    write(&rig, &mut connection, 3, b"\x17\x03\x03");
    assert_eq!(rig.loop_reads(&mut connection), Whose::Owner);
}

#[test]
fn an_offer_of_http2_silences_a_thread_only_once_requests_overlap() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    write(&rig, &mut connection, 1, &client_hello(b"\x02h2"));
    assert_eq!(rig.loop_reads(&mut connection), Whose::Shared);
    assert_eq!(write(&rig, &mut connection, 1, b"\x17\x03"), Whose::Caller);
    assert_eq!(
        connection.receive_reply(&rig.memory, &rig.caller(1), false),
        Whose::Caller
    );
    let writes = [3, 5].map(|span| write(&rig, &mut connection, span, b"\x17\x03"));
    assert_eq!(writes, [Whose::Caller, Whose::Shared]);
}

#[test]
fn the_rest_of_an_unsampled_write_is_no_second_request() {
    let (rig, mut connection) = (Rig::new(), Connection::zeroed());
    connection.send_request(&rig.caller(2));
    connection.send_request(&rig.caller(0));
    assert_eq!(rig.loop_reads(&mut connection), Whose::Nobody);
    connection.send_request(&rig.caller(1));
    assert_eq!(rig.loop_reads(&mut connection), Whose::Owner);
}

#[test]
fn queued_bytes_have_an_owner_only_if_all_are_of_one_trace() {
    for (writers, whose) in [
        ([1, 1, 1], Whose::Owner),
        ([2, 1, 1], Whose::Nobody),
        ([1, 3, 3], Whose::Nobody),
    ] {
        let (rig, mut connection) = (Rig::new(), Connection::zeroed());
        for writer in writers {
            connection.queue(|connection| _ = connection.send_response(&rig.caller(writer), None));
        }
        assert_eq!(
            [(); 2].map(|()| connection.flush(THREAD)),
            [Some(whose), None]
        );
    }
}

#[test]
fn http2_is_known_by_its_preface_its_frames_or_an_offer_in_tls() {
    assert!(is_multiplexed(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"));
    assert!(is_multiplexed(b"\0\0\x02\x01\x04\0\0\0\x07\x82\x86"));
    assert!(is_multiplexed(b"\0\0\0\x04\0\0\0\0\0"));
    assert!(is_multiplexed(&client_hello(b"\x08http/1.1\x02h2")));
    assert!(!is_multiplexed(&client_hello(b"\x08http/1.1")));
    let postgres: [&[u8]; 2] = [b"\0\0\0\x08\x04\xd2\x16\x2f", b"\0\0\0\x29\0\x03\0\0user\0"];
    assert!(
        !postgres
            .into_iter()
            .chain([b"PUT / HTTP/1.1\r\n".as_slice(), b""])
            .any(is_multiplexed)
    );
}

#[test]
fn a_cut_or_corrupt_hello_is_read_no_further_than_it_goes() {
    let whole = client_hello(b"\x02h2");
    let mut random = fastrand::Rng::with_seed(1);
    for length in 0..whole.len() - 4 {
        let mut hello = whole.clone();
        assert!(
            with_bytes(&hello, |bytes| Bytes {
                length: length as u64,
                ..bytes
            }
            .offer_http2())
                != Ok(true)
        );
        hello[length] = random.u8(..);
        is_multiplexed(&hello);
    }
}
