import pytest

from notifyd.policy.replies import Fate, Reply, Stage, judge

TABLE = """
CONNECT relay      554 5.7.1 No service
CONNECT relay      535 5.7.8 Username and Password not accepted
MAIL    relay      421 4.7.0 Try again later, closing connection
MAIL    relay      530 5.7.0 Must issue a STARTTLS command first
MAIL    relay      452 4.3.1 Insufficient system storage
MAIL    relay      451 Authentication failed: Maximum credits exceeded
MAIL    relay      550 5.7.30 Basic authentication is not supported for Client Submission
MAIL    relay      550 5.7.1 Daily SMTP relay limit exceeded for user
RCPT    relay      530 5.7.0 Authentication required
RCPT    relay      550 Maximum number of messages per day exceeded
RCPT    relay      550 Too many recipients per hour
RCPT    relay      450 4.7.1 <ana@example.com>: Recipient address rejected: Rate limit exceeded
RCPT    relay      554 5.7.1 <ana@example.com>: Recipient address rejected: Daily sending quota exceeded
RCPT    relay      450 4.7.1 Error: too many messages, slow down
RCPT    relay      550 Too many recipients this hour: hourly limit reached
DATA    relay      550 5.4.5 Daily user sending limit exceeded
DOT     relay      454 Throttling failure: Daily message quota exceeded
DOT     relay      432 4.3.2 STOREDRV.ClientSubmit; sender thread limit exceeded
DOT     relay      554 5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException
DOT     relay      554 5.2.2 mailbox full
DOT     relay      550 5.2.251 Sender throttled due to continuous mailbox full errors
DOT     relay      554 Your account is on probation and domains are limited to 100 messages / hour
DOT     relay      421 4.7.28 Our system has detected an unusual rate of unsolicited mail
RCPT    dropped    421 4.7.0 Error: too many errors
DOT     dropped    421 4.3.0 Closing
RCPT    dropped    0 the relay closed the connection
BODY    dropped    0 timed out
DATA    dropped    250 Ok
DOT     uncertain  0 timed out
DOT     uncertain  354 Go ahead
DOT     sent       250 Ok: queued; your daily quota is nearly used up
RCPT    excess     452 4.5.3 Error: too many recipients
RCPT    excess     452 Too many recipients
RCPT    excess     552 Too many recipients
RCPT    temporary  450 4.2.0 <ratelimit@example.com>: Recipient address rejected: Greylisted
RCPT    temporary  452 4.2.2 The email account that you tried to reach is over quota
RCPT    temporary  450 4.2.1 The user you are trying to contact is receiving mail at a rate that prevents delivery
RCPT    temporary  452 Try later
RCPT    temporary  454 4.7.1 <ana@example.com>: Relay access denied
DOT     temporary  451 4.3.0 Error: queue file write error
RCPT    final      550 5.1.1 <ana@example.com>: Recipient address rejected: User unknown in relay recipient table
RCPT    final      550 No such user here
RCPT    final      550 5.1.2 Host unknown (creditsuisse.example)
RCPT    final      550 <relay.sender@example.com> unknown
RCPT    final      553 5.1.3 Bad recipient address syntax
RCPT    final      552 5.2.2 Mailbox quota exceeded
MAIL    unfit      552 5.3.4 Message size exceeds fixed limit
DOT     unclear    552 Message too large
DOT     unfit      552 5.3.4 Message exceeds relay size limit
DOT     unclear    552 5.2.2 Message rejected: mailbox over quota
RCPT    final      550 Mailbox size limit exceeded
DOT     unfit      554 5.6.0 Malformed message
RCPT    unclear    554 5.7.1 <ana@example.com>: Relay access denied
RCPT    unclear    550 relay not permitted
RCPT    unclear    550 Allowance exceeded
RCPT    unclear    550 Sender verify failed
RCPT    unclear    550 Please log in first
RCPT    unclear    550 5.1.0 <shop@example.com>: Sender address rejected: User unknown
RCPT    unclear    553 5.1.8 Domain of sender address does not exist
RCPT    unclear    550 5.7.1 Policy
DOT     unclear    554 5.7.9 Message not accepted for policy reasons
MAIL    unclear    550 No such user here
DOT     unclear    554 Message rejected: Email address is not verified
DOT     unclear    554 5.2.252 SendAsDenied; shop@example.com not allowed to send as billing@example.com
"""


@pytest.mark.parametrize("line", TABLE.strip().splitlines())
def test_the_first_guess(line):
    stage, fate, code, text = line.split(maxsplit=3)
    assert judge(Stage[stage], Reply(int(code), text)) is Fate(fate)
