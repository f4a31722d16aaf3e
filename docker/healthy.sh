# Whether the server listens on the port that its invite names. Python would take a second to ask.
[[ $(<"$FEDLOOM_INVITE_FILE") =~ :([0-9]+) ]] && : <"/dev/tcp/127.0.0.1/${BASH_REMATCH[1]}"
