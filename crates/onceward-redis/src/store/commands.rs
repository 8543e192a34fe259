//! Builds the commands for a batch, and decodes their replies.

use onceward::store::{Action, Owner, Record, RecordId, Reply, StoreError, Version, Write};
use redis::{Cmd, RedisWrite, ToRedisArgs, Value};

use super::format::{self, FRONT, Writer};
use crate::error::unexpected;
use crate::key::Key;
use crate::net::{Answer, ReplyContext, Request, Servers};
use crate::script;

/// The most operations in one script call. It blocks the server, and Lua unpacks only some thousand keys.
const MAX_OPS_PER_CALL: usize = 512;

/// What the script does to one key.
#[derive(Clone, Copy)]
pub(super) enum ScriptOp<'a> {
    Update(&'a Write),
    Release(Owner),
    TakeOver(Version, &'a Write),
    Claim(&'a Write),
    Read,
    /// Reads it with the result cut to one byte.
    List,
    /// The same, but a record that has not lapsed is absent.
    ListLapsed,
}

impl<'a> From<&'a Action> for ScriptOp<'a> {
    fn from(action: &'a Action) -> Self {
        match action {
            Action::Read => Self::Read,
            Action::Claim(write) => Self::Claim(write),
            Action::TakeOver(version, write) => Self::TakeOver(*version, write),
            Action::Update(write) => Self::Update(write),
            Action::Release(owner) => Self::Release(*owner),
        }
    }
}

impl ScriptOp<'_> {
    fn letter(self) -> u8 {
        match self {
            Self::Update(_) => b'U',
            Self::Release(_) => b'X',
            Self::TakeOver(..) => b'T',
            Self::Claim(_) => b'C',
            Self::Read => b'R',
            Self::List => b'L',
            Self::ListLapsed => b'P',
        }
    }

    fn write(&self) -> Option<&Write> {
        match self {
            Self::Update(write) | Self::TakeOver(_, write) | Self::Claim(write) => Some(write),
            _ => None,
        }
    }

    /// Its condition, if it has one; then, if it writes, the front with the result, the head and the time to live.
    fn add_arguments(self, call: &mut Cmd) {
        match self {
            Self::Update(&Write { owner, .. }) | Self::Release(owner) => {
                call.write_arg(&format::running_prefix(owner))
            }
            Self::TakeOver(version, _) => call.write_arg(&format::version(version)),
            _ => {}
        }
        if let Some(write) = self.write() {
            let body = Joined([&format::front(write, Writer::Script), format::result(write)]);
            call.arg(body).arg(&*write.head).arg(format::ttl(write));
        }
    }
}

/// Pieces that make one argument, copied straight into the command.
struct Joined<'a, const N: usize>([&'a [u8]; N]);

impl<const N: usize> ToRedisArgs for Joined<'_, N> {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let mut argument = out.writer_for_next_arg();
        for piece in self.0 {
            std::io::Write::write_all(&mut argument, piece).expect("a command grows in memory");
        }
    }
}

/// A claim outside Lua. It answers nil if it made the record, and else with the value that is there.
pub(super) fn plain_claim(servers: &Servers, id: RecordId, write: &Write) -> Request {
    let key = Key::record(id);
    let value = Joined([&format::front(write, Writer::Set), format::result(write), &write.head]);
    let mut set = Cmd::with_capacity(7, 128 + FRONT + write.size());
    set.arg("SET").arg(key.as_bytes()).arg(value).arg("NX").arg("GET").arg("PX").arg(format::ttl(write));
    servers.request(&key, set)
}

/// The script calls for these operations, in order. With `touch`, each record that is shown is also written as it is, so
/// that `WAIT` covers it.
pub(super) fn calls(servers: &Servers, script_ops: &[(RecordId, ScriptOp<'_>)], touch: bool) -> Vec<Request> {
    let size = if servers.has_slots() { 1 } else { MAX_OPS_PER_CALL };
    let call = |script_ops: &[(RecordId, ScriptOp<'_>)]| {
        let bytes = script_ops.iter().map(|(_, op)| 160 + op.write().map_or(0, Write::size)).sum();
        let mut call = script::call(3 + 5 * script_ops.len(), bytes);
        call.arg(script_ops.len());
        script_ops.iter().for_each(|(id, _)| call.write_arg(Key::record(*id).as_bytes()));
        call.arg(script_ops.iter().map(|(_, op)| op.letter()).collect::<Vec<u8>>()).arg(touch);
        script_ops.iter().for_each(|(_, op)| op.add_arguments(&mut call));
        servers.request(&Key::record(script_ops[0].0), call)
    };
    script_ops.chunks(size).map(call).collect()
}

/// The replies to the calls for this many operations, each with its call's context.
pub(super) fn read_replies(
    answers: impl IntoIterator<Item = Answer>,
    script_ops: usize,
    touch: bool,
) -> Result<Vec<(Reply, ReplyContext)>, StoreError> {
    let mut replies = Vec::with_capacity(script_ops);
    for Answer { value, context } in answers {
        let Value::Array(values) = value else { return Err(unexpected(&value)) };
        for value in values {
            let (reply, has_written) = match value {
                Value::Int(0) => (Reply::Refused, false),
                Value::Int(1) => (Reply::Applied, true),
                Value::Int(2) => (Reply::Absent, false),
                Value::Int(3) => (Reply::Found(Record::unreadable(context.time)), false),
                shown => (found(shown).ok_or_else(|| unexpected(&Value::Nil))?, touch),
            };
            if has_written {
                context.note_write();
            }
            replies.push((reply, context.clone()));
        }
    }
    if replies.len() == script_ops { Ok(replies) } else { Err(unexpected(&Value::Nil)) }
}

fn found(shown: Value) -> Option<Reply> {
    use Value::{BulkString, Int};
    let [BulkString(owner), BulkString(head), result, Int(lease_until), Int(keep), Int(now)] =
        <[Value; 6]>::try_from(shown.into_sequence().ok()?).ok()?
    else {
        return None;
    };
    let result = if let BulkString(result) = result { Some(result.into()) } else { None };
    let owner = Owner(owner.try_into().ok()?);
    Some(Reply::Found(format::record(owner, head.into(), result, lease_until, keep, now)))
}
